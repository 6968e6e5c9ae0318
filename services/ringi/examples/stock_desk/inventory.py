"""The business system: stock and supplier orders, in the SQLite file named by STOCK_DESK_DB."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path

from pydantic import BaseModel

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS items (
    item_code TEXT PRIMARY KEY, name TEXT NOT NULL, in_stock INTEGER NOT NULL, next_arrival TEXT
);
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, item_code TEXT NOT NULL, qty INTEGER NOT NULL
);
INSERT OR IGNORE INTO items VALUES
    ('A-10293', 'Stainless hex bolt', 120, date('now', '+14 days')),
    ('B-20417', 'Ball bearing', 45, date('now', '+7 days')),
    ('C-30558', 'Drive shaft', 0, date('now', '+21 days')),
    ('D-40771', 'Rubber gasket', 2400, NULL);
PRAGMA user_version = 1;
COMMIT;
"""


class Stock(BaseModel):
    item_code: str
    name: str
    in_stock: int
    next_arrival: date | None


class Order(BaseModel):
    order_id: str
    item_code: str
    qty: int


@contextmanager
def database() -> Iterator[sqlite3.Connection]:
    """One transaction. A new file starts with a few sample items."""
    path = Path(os.environ.get("STOCK_DESK_DB") or ".ringi/stock-desk.sqlite3")
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=4)) as db, db:
        db.row_factory = sqlite3.Row
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.executescript(_SCHEMA)
        yield db


def stock_of(item_code: str) -> Stock | None:
    with database() as db:
        row = db.execute("SELECT * FROM items WHERE item_code = ?", [item_code]).fetchone()
    return Stock(**row) if row else None


def place_order(item_code: str, qty: int, key: str) -> Order | None:
    """The same key always gives the same order, which is what makes a retry safe."""
    with database() as db:
        db.execute(
            "INSERT OR IGNORE INTO orders (key, item_code, qty) "
            "SELECT ?, item_code, ? FROM items WHERE item_code = ?",
            [key, qty, item_code],
        )
        row = db.execute("SELECT * FROM orders WHERE key = ?", [key]).fetchone()
    return Order(order_id=f"PO-{row['id']:04}", **row) if row else None
