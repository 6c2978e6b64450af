"""Prints Markdown tables in the form that docs/performance.md uses."""


def print_markdown(title: str, headings: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)
