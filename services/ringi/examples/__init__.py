"""Example agents, written only against the public API."""

STOCK_DESK = "ringi.examples.stock_desk:agent"
WEATHER = "ringi.examples.weather:agent"
