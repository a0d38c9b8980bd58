"""These tests cover files whose plainest reading is wrong, and the readers' limits. They need no model."""

import csv
import datetime
import gzip
import io
import itertools
import json
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data.cells import as_text, escape_formula, unescape_formula
from finetune_engine.data.output.table_files import write_table
from finetune_engine.data.records import RowError
from finetune_engine.data.sources import open_source
from finetune_engine.data.sources.reading import ReadContext
from finetune_engine.run_data.survey import survey


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    tables = open_source(str(path), None, None, ["train"], preview=False).tables(ReadContext(**options))
    return [row for table in tables for row in table.rows]


def cells(path, content=None, **options):
    return [row.cells for row in read(path, content, **options)]


def text(path, content=None):
    return "".join(piece.text for piece in read(path, content))


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def docx(body):
    root = "http://schemas.openxmlformats.org"
    spaces = f'xmlns:w="{root}/wordprocessingml/2006/main" xmlns:m="{root}/officeDocument/2006/math"'
    return zipped({"word/document.xml": f"<w:document {spaces}><w:body>{body}</w:body></w:document>"})


def xlsx(rows, old=b"", new=b"", number_format=None):
    """Return a workbook in whose XML `old` is replaced by `new`."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    if number_format:
        book.active["B2"].number_format = number_format
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        return zipped({name: archive.read(name).replace(old, new) for name in archive.namelist()})


def pdf(pages, password=None):
    """Return an A4 file. A page lists its lines' heights and texts, in which \\001 is the ligature fi."""

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = pypdf.PdfWriter()
    ligatures = pypdf.generic.ArrayObject([pypdf.generic.NumberObject(1), NameObject("/fi")])
    font = dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Times-Roman"))
    font |= dictionary(Encoding=dictionary(Differences=ligatures))
    for lines in pages:
        page = writer.add_blank_page(595, 842)
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F=font))
        commands = "\n".join(f"BT /F 11 Tf 72 {height} Td ({line}) Tj ET" for height, line in lines)
        (stream := DecodedStreamObject()).set_data(commands.encode())
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), compression="zstd")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",text\n0,Hello there.\n1,Goodbye.\n", {"Unnamed: 1": "0", "text": "Hello there."}),
        (",Ticket\n0,It broke.\n1,It is late.\n", {"Unnamed: 1": "0", "Ticket": "It broke."}),
        (",Ticket,Team\nx1,broken,it\nx2,late,post\n", {"Unnamed: 1": "x1", "Ticket": "broken", "Team": "it"}),
        (
            "Ticket,,Team\nIt broke.,1,it\nIt is late.,2,post\n",
            {"Ticket": "It broke.", "Unnamed: 2": "1", "Team": "it"},
        ),
        (",0,1\n0,Why?,So.\n1,How?,Thus.\n", {"Unnamed: 1": "0", "0": "Why?", "1": "So."}),
        (
            "Team,Ticket,\nit,It broke.,0\npost,It is late.,1\n",
            {"Team": "it", "Ticket": "It broke.", "Unnamed: 3": "0"},
        ),
        (
            "Questions,,Draft\nquestion,answer,Team\nWhy?,So.,it\nHow?,Thus.,it\n",
            {"question": "Why?", "answer": "So.", "Team": "it"},
        ),
        ("Report,Draft,\nA,B,C\n1,2,3\n4,5,6\n", {"A": "1", "B": "2", "C": "3"}),
        (",Report\nTicket,Team\nIt broke.,it\nIt is late.,post\n", {"Ticket": "It broke.", "Team": "it"}),
    ],
)
def test_a_header_may_leave_columns_unnamed_and_a_title_is_still_no_header(tmp_path, content, expected):
    rows = cells(tmp_path / "data.csv", content)
    assert (rows[0], len(rows)) == (expected, 2)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_table_that_was_written_here_is_read_back_unchanged(tmp_path, name):
    labels = ["@billing", "-negative", "=1+1", " + more", "-5", "'tis", "'=kept", "'+' adds", "+' odd", "''@twice"]
    records = [{"text": f"- Item {index}.", "label": label} for index, label in enumerate(labels)]
    write_table(tmp_path / name, ["text", "label"], lambda: records)
    assert cells(tmp_path / name) == records
    assert cells(tmp_path / name, verbatim=True)[0]["label"] == "'@billing"


def test_any_text_survives_its_escaping():
    for letters in itertools.product("'-@a 1", repeat=5):
        assert unescape_formula(escape_formula(original := "".join(letters))) == original


def test_an_apostrophe_that_guards_no_formula_is_kept(tmp_path):
    texts = ["'Tis the season.", "'-ish' is a suffix.", "'+' adds.", "'90s music.", "'-5"]
    csv.writer(file := io.StringIO()).writerows([["text"], *zip(texts, strict=True)])
    assert [row["text"] for row in cells(tmp_path / "data.csv", file.getvalue())] == texts


@pytest.mark.parametrize("name", ["DATA.JSON", "Data.Json.GZ"])
def test_a_suffix_means_the_same_in_upper_case(tmp_path, name):
    records = [{"prompt": "a", "response": "b"}, {"prompt": "c", "response": "d"}]
    content = json.dumps({"data": records}).encode()
    assert cells(tmp_path / name, gzip.compress(content) if name.endswith("GZ") else content) == records


@pytest.mark.parametrize("name", ["tea.txt", "tea.train", "tea.valid", "tea.ft"])
def test_fasttext_lines_are_texts_with_labels(tmp_path, name):
    rows = read(tmp_path / name, "__label__green Sencha, steamed.\n\n__label__black\tAssam\nKeemun __label__black\n")
    assert [(row.number, row.cells["text"], row.cells["label"]) for row in rows] == [
        (1, "Sencha, steamed.", "green"),
        (3, "Assam", "black"),
        (4, "Keemun", "black"),
    ]
    (row,) = read(tmp_path / name, "__label__green __label__scented Jasmine\n")
    assert row.cells["label"] == "green, scented"


def test_a_folder_of_fasttext_files_gives_its_training_split(tmp_path):
    (tmp_path / "tea.train").write_text("__label__green Sencha\n")
    (tmp_path / "tea.valid").write_text("__label__black Assam\n")
    assert cells(tmp_path) == [{"text": "Sencha", "label": "green"}]


@pytest.mark.parametrize("name", ["tags.conll", "tags.txt", "tags.tsv", "tags.train"])
@pytest.mark.parametrize(
    ("content", "text", "entities"),
    [
        ('Ada\tB-PER\nsaid\tO\n"\tO\n\nKew\tB-LOC\nwon\tO\n', 'Ada said "', [[0, 3, "PER"]]),
        (
            "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B-PER\nwrote VBD B-VP O\nit PRP B-NP O\n",
            "Ada wrote it",
            [[0, 3, "PER"]],
        ),
        ("Ada\tNNP\n.\t.\n\nKew\tNNP\nwon\tVBD\n.\t.\n", "Ada .", [[0, 3, "NNP"], [4, 5, "."]]),
    ],
)
def test_conll_is_read_by_sentence_whatever_its_name(tmp_path, name, content, text, entities):
    assert read(tmp_path / name, content)[0].cells == {"text": text, "entities": entities}


def test_a_table_of_single_words_is_not_conll(tmp_path):
    assert len(read(tmp_path / "blood.tsv", "name\tgroup\nAda\tO\nKen\tB-positive\nMo\tO\n")) == 3


@pytest.mark.parametrize("result", [b"<v></v>", b"<v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_with_no_stored_result_is_never_read_as_a_value(tmp_path, result):
    path = tmp_path / "book.xlsx"
    path.write_bytes(xlsx([("question", "answer"), ("Sum?", "=2+3")], b"<v></v>", result))
    with pytest.raises(InputError, match=r"'answer' in row 2 .* no stored result"):
        survey(Spec(model="unused", data=str(path)))
    (row,) = cells(path, keeps_every_row=True)
    assert (row["question"], row["answer"].value) == ("Sum?", "=2+3")
    with pytest.raises(RowError, match="no stored result"):
        as_text(row["answer"])


def test_a_formula_with_no_stored_result_may_stand_in_a_column_that_is_not_used(tmp_path):
    rows = [("question", "answer", "length"), ("Sum?", "Five.", "=LEN(B2)")]
    (path := tmp_path / "book.xlsx").write_bytes(xlsx(rows))
    assert survey(Spec(model="unused", data=str(path))).first_reply == "Five."
    with pytest.raises(InputError, match=r"Row 3 .* no stored result"):
        read(path, xlsx([*rows, ("=A2", "=B2")]))


@pytest.mark.parametrize(
    ("cell", "shown"), [(b'"B2"><f>2+3</f><v>5</v>', "5"), (b'"B2" t="str"><f>""</f><v></v>', "")], ids=["5", "empty"]
)
def test_a_formula_gives_its_stored_result(tmp_path, cell, shown):
    book = xlsx([("question", "answer"), ("Sum?", "=2+3")], b'"B2"><f>2+3</f><v></v>', cell)
    assert cells(tmp_path / "book.xlsx", book) == [{"question": "Sum?", "answer": shown}]


@pytest.mark.parametrize(
    ("format_id", "serial", "shown"),
    [(31, 45355, "2024-03-04"), (57, 45355.5, "2024-03-04 12:00:00"), (32, 0.75, "18:00:00")],
)
def test_an_east_asian_date_is_a_date(tmp_path, format_id, serial, shown):
    book = xlsx([("question", "answer"), ("When?", serial)], b'numFmtId="2"', b'numFmtId="%d"' % format_id, "0.00")
    (row,) = cells(tmp_path / "book.xlsx", book)
    assert row["answer"] == shown
    assert isinstance(row["answer"].value, datetime.datetime | datetime.time)


def test_a_narrow_table_is_not_passed_over_for_a_wide_one(tmp_path):
    book = openpyxl.Workbook()
    log = book.create_sheet()
    for row in [("Ticket", "Team"), *[(f"Part {number} broke.", "it") for number in range(49)]]:
        book.active.append(row)
        log.append(range(1, 12))
    book.save(tmp_path / "book.xlsx")
    assert cells(tmp_path / "book.xlsx")[0] == {"Ticket": "Part 0 broke.", "Team": "it"}


def test_a_page_of_notes_before_the_table_is_passed_over(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    sheet = book.create_sheet()
    for row in [("Ticket", "Team"), ("It broke.", "it"), ("It is late.", "post")]:
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    assert [row["Team"] for row in cells(tmp_path / "book.xlsx")] == ["it", "post"]


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        ("<p>10<sup>6</sup> of H<sub>2</sub>O</p>", "10<sup>6</sup> of H<sub>2</sub>O"),
        ("<p>Add <math><mfrac><mn>1</mn><mn>2</mn></mfrac></math> cup.</p>", r"Add $\frac{1}{2}$ cup."),
        (
            '<math><semantics><mi>π</mi><annotation encoding="application/x-tex">\\pi</annotation></semantics></math>'
            '<span class="katex-html">π</span>',
            r"$\pi$",
        ),
        ("<html><head><title>Tea</title><body><ul><li>green<li>black</ul>", "- green\n- black"),
        ("<head><title>Tea</title><main>Brew it.</main>", "Brew it."),
        ("<header>Tea</header><aside>Milk</aside>", "Tea\n\nMilk"),
        (
            "<table><tr><th>A<th>B<th>C<tr><td rowspan=2>x<td>1<td rowspan=3>z<tr><td>2<tr><td colspan=2>w</table>",
            "| A | B | C |\n| --- | --- | --- |\n| x | 1 | z |\n| x | 2 | z |\n| w | | z |",
        ),
    ],
)
def test_a_page_keeps_its_meaning_in_markdown(tmp_path, html, markdown):
    assert text(tmp_path / "page.html", html) == markdown


def test_word_keeps_its_exponents_and_equations(tmp_path):
    half = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    power = '<w:r><w:t>10</w:t></w:r><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>6</w:t></w:r>'
    body = f"<w:p>{power}<w:r><w:t> by </w:t></w:r><m:oMath>{half}</m:oMath></w:p>"
    given = "".join(f"<m:e><m:r><m:t>{event}</m:t></m:r></m:e>" for event in "AB")
    body += f"<w:p><m:oMathPara><m:oMath><m:d>{given}</m:d></m:oMath></m:oMathPara></w:p>"
    assert text(tmp_path / "a.docx", docx(body)).split("\n\n") == [
        r"10<sup>6</sup> by $\frac{1}{2}$",
        r"$$\left( A\mid B\right)$$",
    ]


def test_a_pdf_loses_the_marks_of_its_typesetting_and_nothing_else(tmp_path):
    bodies = [
        ["Step 1", "A well-known tea is \\001rst with-", "ered, and then"],
        ["Step 2", "It is a well-", "known craft in Anglo-", "Indian trade, which"],
        ["pays.", "Step 3"],
    ]
    pages = [
        [(805, "The Tea Book"), *zip(range(750, 0, -14), body, strict=False), (40, f"Page {number} of 30")]
        for number, body in enumerate(bodies, 7)
    ]
    assert text(tmp_path / "a.pdf", pdf(pages)) == (
        "Step 1\nA well-known tea is first withered, and then\n\n"
        "Step 2\nIt is a well-known craft in Anglo-Indian trade, which\npays.\nStep 3"
    )


def test_an_encrypted_pdf_is_read_unless_it_needs_a_password(tmp_path):
    assert text(tmp_path / "a.pdf", pdf([[(700, "Open to all.")]], password="")) == "Open to all."
    with pytest.raises(InputError, match="needs a password"):
        read(tmp_path / "a.pdf", pdf([[(700, "Secret.")]], password="key"))


MIB = 2**20
ONE_CELL = [("question", "answer"), ("Why?", "HERE")]
NOISE = random.Random(0).randbytes(MIB // 4).hex()
PAST_A_LIMIT = {
    "blank.csv.gz": (lambda: gzip.compress(b"\n" * 33 * MIB), "200 times its size"),
    "cell.xlsx": (lambda: xlsx(ONE_CELL, b"HERE", b"a" * 33 * MIB), "200 times its size"),
    "noisy-cell.xlsx": (lambda: xlsx(ONE_CELL, b"HERE", NOISE.encode() + b"a" * 33 * MIB), "16 million"),
    "cell.parquet": (lambda: parquet(text=["a" * 33 * MIB]), "200 times its size"),
    "shorter-cell.parquet": (lambda: parquet(text=["a" * 17 * MIB]), "16 million"),
    "nulls.parquet": (lambda: parquet(text=pyarrow.nulls(9 * MIB, pyarrow.int8())), "200 times its size"),
    "long.docx": (lambda: docx(f"<w:p><w:r><w:t>{'a' * 33 * MIB}</w:t></w:r></w:p>"), "over 32 MiB"),
    "tags.docx": (lambda: docx("<w:p/>" * MIB), "1,000,000 tags"),
    "deep.docx": (lambda: docx("<w:tbl><w:tr><w:tc>" * 40 + "</w:tc></w:tr></w:tbl>" * 40), "100 levels"),
    "long.html": (lambda: "a" * 17 * MIB, "16 million"),
    "tags.html": (lambda: "<br>" * MIB, "1,000,000 tags"),
    "deep.html": (lambda: "<div>" * 300 + "text", "200 levels"),
    "spans.html": (lambda: f"<table><tr><td rowspan=0>{NOISE}" + "<tr><td>b" * 40, "16 million"),
    "page.pdf": (lambda: pdf([[(700, "a" * 17 * MIB)]]), "16 MiB"),
    "wide.csv": (lambda: "a," * 20_000, "16,384 cells"),
    "wide.jsonl": (lambda: json.dumps(dict.fromkeys(map(str, range(20_000)))), "16,384 cells"),
    "quotes.csv": (lambda: "question,answer\n" + 'a","b\n' * 20_000, "never closed"),
}


def test_a_text_whose_quotes_never_close_is_a_document(tmp_path):
    content = 'a","b\n' * 2000
    assert text(tmp_path / "d.txt", content) == content


def test_a_parquet_file_with_garbled_metadata_is_refused_by_name(tmp_path):
    table = pyarrow.table({"text": ["a"]}, metadata={"huggingface": "{"})
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    with pytest.raises(InputError, match=r"Cannot read d\.parquet"):
        read(tmp_path / "d.parquet")


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_with_that_limit(tmp_path, name):
    content, limit = PAST_A_LIMIT[name]
    with pytest.raises(InputError, match=limit):
        read(tmp_path / name, content())


def test_a_page_at_the_limit_of_nesting_is_read(tmp_path):
    assert text(tmp_path / "deep.html", "<div>" * 198 + "text") == "text"
    tables = "<w:tbl><w:tr><w:tc>" * 31 + "<w:p><w:r><w:t>text</w:t></w:r></w:p>" + "</w:tc></w:tr></w:tbl>" * 31
    assert "text" in text(tmp_path / "deep.docx", docx(tables))
