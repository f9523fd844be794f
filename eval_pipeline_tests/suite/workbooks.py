"""Writes minimal .xlsx files."""

import zipfile
from xml.sax.saxutils import escape

SPREADSHEET = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = "http://schemas.openxmlformats.org/package/2006/relationships"


def format_cell(reference, value):
    """`=1+1=2` is a formula with a saved value, and `=1+1` is one without."""
    if isinstance(value, bool):
        return f'<c r="{reference}" t="b"><v>{value:d}</v></c>'
    if isinstance(value, int | float):
        return f'<c r="{reference}"><v>{value}</v></c>'
    if value == '=""':
        return f'<c r="{reference}" t="str"><f>""</f><v></v></c>'
    if value.startswith("="):
        formula, _, saved_value = value[1:].partition("=")
        return f'<c r="{reference}"><f>{formula}</f><v>{saved_value}</v></c>'
    if value == "#REF!":
        return f'<c r="{reference}" t="e"><v>{value}</v></c>'
    return f'<c r="{reference}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'


def format_sheet(rows, merged_range):
    data = ""
    for number, row in enumerate(rows, 1):
        cells = zip("ABCDEFGH", row, strict=False)
        filled = (format_cell(f"{c}{number}", value) for c, value in cells if value is not None)
        data += f'<row r="{number}">{"".join(filled)}</row>'
    merged = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>' if merged_range else ""
    return f'<worksheet xmlns="{SPREADSHEET}"><sheetData>{data}</sheetData>{merged}</worksheet>'


def write_workbook(path, sheets, merged_range=None):
    """`sheets` maps each sheet's name to its rows."""
    entries, relationships = "", ""
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, rows) in enumerate(sheets.items(), 1):
            target = f"worksheets/sheet{number}.xml"
            archive.writestr(f"xl/{target}", format_sheet(rows, merged_range))
            entries += f'<sheet name="{name}" sheetId="{number}" r:id="rId{number}"/>'
            relationships += (
                f'<Relationship Id="rId{number}" Type="{RELATIONSHIPS}/worksheet" '
                f'Target="{target}"/>'
            )
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{SPREADSHEET}" xmlns:r="{RELATIONSHIPS}">'
            f"<sheets>{entries}</sheets></workbook>",
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels",
            f'<Relationships xmlns="{PACKAGE}">{relationships}</Relationships>',
        )
        archive.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{PACKAGE}"><Relationship Id="rId1" '
            f'Type="{RELATIONSHIPS}/officeDocument" Target="xl/workbook.xml"/></Relationships>',
        )
    return path
