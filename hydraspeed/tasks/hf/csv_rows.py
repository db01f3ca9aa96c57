"""The rows of a CSV or TSV file. Every cell is text: "NA" and "007" stay what they are."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.fields import key_of
from hydraspeed.tasks.hf.sources import DataFile, is_header

# In characters. A cell that is longer is taken for one whose end is missing.
_LONGEST_CELL = 1 << 28
_TITLE_LINES = 6
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


def csv_rows(file: DataFile, on_read: Callable[[int], None]) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(_LONGEST_CELL)
    text = file.lines(on_read)
    skipped, header = next(
        ((number, line) for number, line in enumerate(text) if line.strip(" \t,;\n")), (0, "")
    )
    if hint := re.fullmatch(r"sep=(.)\n", header):  # Excel's.
        skipped, header = skipped + 1, next(text, "")
    if not (file.is_earlier or is_header(header) or "text" in map(key_of, re.split("[,;\t|]", header))):
        # A report has its title above the header.
        below = list(islice(text, _TITLE_LINES))
        titles = next((number for number, line in enumerate(below, 1) if is_header(line)), 0)
        skipped, header = skipped + titles, [header, *below][titles]
        text = chain(below[titles:], text)
    delimiter = hint[1] if hint else max(",;\t|", key=re.sub('"[^"]*"', "", header).count)
    # One column has no delimiter to show, and then only its name tells a TSV file.
    delimiter = "\t" if delimiter not in header and ".tsv" in str(file).lower() else delimiter
    padded = not re.search(rf"{re.escape(delimiter)}\S", header) and f"{delimiter} " in header
    if delimiter == "\t" and '"' not in header and not file.is_earlier:
        text = _with_quoting(text, lambda: _are_quotes_text(file, skipped + 1, header.count("\t")))
    reader = csv.reader(chain([header], text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = skipped + 1
    try:
        names = [name.strip() for name in next(reader, [])]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise csv.Error(f"the column '{twice}' is there twice")
        # Several may lack a name.
        keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
        while (line := skipped + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            if not any(map(str.strip, cells)) or [each.strip(" \ufeff") for each in cells] == names:
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise csv.Error(
                    f"it has {len(cells)} cells, and the header in line {skipped + 1} has {len(names)}. "
                    f"Text with {delimiter!r} or a line break in it needs double quotes"
                )
            yield f"{file}, line {line}", dict(zip(keys, cells, strict=False))
    except csv.Error as error:
        raise ConfigError(f"{file.key}: {file}, line {line} is not CSV: {error}.") from None


def _with_quoting(lines: Iterator[str], are_quotes_text: Callable[[], bool]) -> Iterator[str]:
    """Spreadsheets quote a TSV file's cells, and most programs do not. It matters from the first that opens so."""
    for line in lines:
        if line.startswith('"') or '\t"' in line:
            rest = chain([line], lines)
            yield from map(_quoted, rest) if are_quotes_text() else rest
            return
        yield line


def _quoted(line: str) -> str:
    return '"' + line.removesuffix("\n").replace('"', '""').replace("\t", '"\t"') + '"\n'


def _are_quotes_text(file: DataFile, first: int, tabs: int) -> bool:
    """So they are if each line is a whole row, and a program that quotes cannot have written them."""
    stray = doubled = False
    # The line in which a cell opened that has not been closed, and the first that was closed in the next line.
    opened = doubtful = 0
    for number, line in enumerate(islice(file.lines(), first, None), first + 1):
        if not line.strip():
            continue
        # A line that goes on with a quoted cell may be indented.
        if line.count("\t") != tabs or (opened and line.startswith("\t")):
            return False
        for cell in line.removesuffix("\n").split("\t") if '"' in line else ():
            if opened and _QUOTED.fullmatch(f'"{cell}'):
                doubtful = doubtful or (opened if number == opened + 1 or not tabs else 0)
                stray |= bool(tabs) and number > opened + 1
                opened = 0
            elif not opened and _QUOTED.fullmatch(cell):
                doubled |= '""' in cell[1:-1]
            elif not opened and cell.startswith('"') and _QUOTED.fullmatch(f'{cell}"'):
                opened = number
            else:
                stray |= '"' in (cell.replace('""', "") if opened else cell)
                doubled |= bool(opened) and '""' in cell
    if doubled and not opened:
        return False
    if doubtful and tabs and not (stray or opened):
        raise ConfigError(
            f"{file.key}: {file}, line {doubtful}: a cell opens with a quote that the next line closes, so they "
            "may be one row or two. Save the file as CSV or JSON Lines."
        )
    return stray or bool(opened)
