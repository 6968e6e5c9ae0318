"""A report as JUnit XML, which CI systems show."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ringi.evals.measures import MEASURES, path_of
from ringi.evals.report import CaseResult, Report, Totals

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def to_junit(report: Report) -> str:
    name = f"{report.agent} on {report.model}"
    suite = Element("testsuite", name=f"{name}. {report.notice}" if report.notice else name)
    _properties(suite, report.totals)
    for case in report.cases:
        _case(suite, report, case)
    if comparison := report.comparison:
        test = SubElement(suite, "testcase", classname=report.agent, name="(baseline)")
        if comparison.verdict in ("worse", "unclear"):
            worse = (c.name for c in comparison.changes if c.direction == "worse")
            SubElement(test, "failure", message=comparison.explanation).text = "\n".join(worse)
    if report.stopped:
        test = SubElement(suite, "testcase", classname=report.agent, name="(every case ran)")
        SubElement(test, "error", message=report.stopped)
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counted.items()}
    suite.attrib |= {"time": str(report.seconds), "timestamp": f"{report.time:%Y-%m-%dT%H:%M:%S}"}
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _case(suite: Element, report: Report, case: CaseResult) -> None:
    seconds = str(case.totals.median_seconds)
    test = SubElement(suite, "testcase", classname=report.agent, name=case.name, time=seconds)
    _properties(test, case.totals)
    trial = case.example(passed=False)
    if not trial.passed:
        failure = SubElement(test, "failure", message=trial.failures[0], type=case.state)
        passes = f"{case.source}: {case.passes} of {len(case.trials)} runs passed."
        failure.text = "\n".join([passes, *trial.failures])
    SubElement(test, "system-out").text = "\n".join(path_of(trial))


def _properties(parent: Element, totals: Totals) -> None:
    properties = SubElement(parent, "properties")
    for measure in MEASURES:
        SubElement(properties, "property", name=measure.name, value=measure.show(totals))
    for name, mean in totals.scores.items():
        SubElement(properties, "property", name=name, value=f"{mean:.3g}")
