"""The chat prompts of `speculation.py`. Each workload has one set for each of three rounds."""

from itertools import product

_PYTHON = '''\
import csv
from collections import Counter


def read_orders(path):
    """Return the rows of a CSV file as dictionaries."""
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def revenue_by_country(orders):
    totals = Counter()
    for order in orders:
        if order["status"] != "cancelled":
            totals[order["country"]] += float(order["price"]) * int(order["quantity"])
    return totals


def main():
    orders = read_orders("orders.csv")
    for country, revenue in revenue_by_country(orders).most_common(5):
        print(f"{country:<20} {revenue:>10.2f}")
'''
_JAVASCRIPT = """\
export class Cache {
  constructor(limit = 100) {
    this.limit = limit;
    this.entries = new Map();
  }

  get(key) {
    if (!this.entries.has(key)) return undefined;
    const value = this.entries.get(key);
    this.entries.delete(key);
    this.entries.set(key, value);
    return value;
  }

  set(key, value) {
    this.entries.delete(key);
    this.entries.set(key, value);
    if (this.entries.size > this.limit) {
      const oldest = this.entries.keys().next().value;
      this.entries.delete(oldest);
    }
  }
}
"""
_YAML = """\
services:
  web:
    image: shop/web:2.4
    ports:
      - "8080:8080"
    environment:
      DATABASE_URL: postgres://shop@db:5432/shop
      LOG_LEVEL: debug
    depends_on:
      - db
  mailer:
    image: shop/mailer:1.9
    restart: unless-stopped
    environment:
      QUEUE_NAME: outgoing
      LOG_LEVEL: debug
  db:
    image: postgres:16
    volumes:
      - data:/var/lib/postgresql/data
volumes:
  data: {}
"""


def _edit(language: str, text: str, change: str) -> str:
    return f"```{language}\n{text}```\n\n{change} Reply with the whole updated file, and no more."


EDITS = [
    _edit("python", _PYTHON, "Rename the function read_orders to load_orders in this file."),
    _edit("javascript", _JAVASCRIPT, "Rename the field limit to capacity in this file."),
    _edit("yaml", _YAML, "Change every LOG_LEVEL in this file from debug to info."),
]
QUESTIONS = [
    "Why is the sky blue during the day, but red at sunset? Explain it in detail.",
    "I am moving to a new city where I know nobody. How can I make friends there?",
    "What were the main causes of the fall of the Roman Empire?",
]
WARM_UP = "Describe how bread is baked, step by step."

_HEROES = ["a lighthouse keeper", "a retired spy", "two sisters", "a robot", "a baker", "a fox"]
_EVENTS = [
    *("a storm", "a lost letter", "a locked door", "a night train", "an old map", "a wedding"),
    *("a broken clock", "a flood", "a stolen violin"),
]


def stories(batch: int, *, first: int) -> list[list[str]]:
    """Three rounds of `batch` prompts, from the `first` of 54 different prompts on."""
    prompts = [f"Write a long story about {a} and {b}." for b, a in product(_EVENTS, _HEROES)]
    return [prompts[at : at + batch] for at in range(first, first + 3 * batch, batch)]
