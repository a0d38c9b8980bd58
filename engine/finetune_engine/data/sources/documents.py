"""This module reads the text of PDF, Word and HTML files. Their libraries are imported only when they are needed."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import BadRow, Document, Table
from finetune_engine.data.sources.plain import split_document
from finetune_engine.data.sources.reading import ReadContext, unreadable

_NOT_CONTENT = "head, title, script, style, noscript, template, svg, img, nav, footer, [role=navigation], [hidden]"


def read_pdf(path: Path, context: ReadContext) -> Table:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It warns of every small fault that it has worked around.
    with context.open_binary(path) as file:
        try:
            pages = [page.extract_text().strip() for page in pypdf.PdfReader(file).pages]
        except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
            next_step = "Print it to a new PDF, or save it without its protection."
            raise InputError(f"Cannot read {path.name}", "It is encrypted.", next_step) from None
        except Exception as error:  # Damage surfaces as syntax, key and type errors alike.
            raise unreadable(path, error) from None
    if any(pages) and (blank := pages.count("")):
        context.warnings.add(f"{path.name} has no text on {blank} of its {len(pages)} pages, which may be scans.")
    return _table(path, "\n\n".join(filter(None, pages)), "has no text: it is probably a scan, which needs OCR first")


def read_docx(path: Path, context: ReadContext) -> Table:
    import mammoth

    with context.open_binary(path) as file:
        try:
            html = mammoth.convert_to_html(file, convert_image=lambda _: []).value
        except Exception as error:  # Damage surfaces as zip, XML and key errors alike.
            raise unreadable(path, error) from None
    return _table(path, _as_markdown(html, path), "has no text")


def read_html(path: Path, context: ReadContext) -> Table:
    with context.open_text(path) as file:
        html = file.read()
    return _table(path, _as_markdown(html, path), "has no text outside its scripts and menus")


def _as_markdown(html: str, path: Path) -> str:
    """Return a page's content, with its headings, lists and tables in Markdown, and without the links' addresses."""
    import bs4
    import markdownify

    page = bs4.BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for element in page.select(_NOT_CONTENT):
        element.extract()
    converter = markdownify.MarkdownConverter(
        heading_style="atx", bullets="-", strip=["a"], escape_asterisks=False, escape_underscores=False
    )
    try:
        return re.sub(r"\n{3,}", "\n\n", converter.convert_soup(page.select_one("main, [role=main]") or page)).strip()
    except RecursionError as error:
        raise unreadable(path, error) from None


def _table(path: Path, text: str, reason_if_empty: str) -> Table:
    rows: Iterator[Document | BadRow] = split_document(text, 1) if text else iter([BadRow(1, reason_if_empty)])
    return Table(path.name, rows, is_document=True)
