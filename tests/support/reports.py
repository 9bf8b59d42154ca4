"""Runs job=report, and reads its page."""

from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    """The tags and attributes in use, and the text of each section, bars' tips included."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self._section = set(), set(), {}, "head"
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        if tag in ("header", "section"):
            self._section = dict(attributes).get("id", tag)

    def handle_data(self, data):
        self.texts[self._section] = f"{self.texts.get(self._section, '')} {data}"

    def __getitem__(self, section):
        return " ".join(self.texts[section].split())


def report(jobs, out="out"):
    printed = jobs.main("job=report", f"output.dir={out}")
    assert printed == f"{out}/report.html\n"
    return Page(Path(out, "report.html"))
