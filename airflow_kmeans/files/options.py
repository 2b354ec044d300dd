"""The command's options for reading a file."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Any

from typer import BadParameter, Option


def _build_character_option(characters: str, help: str) -> Any:
    def parse_character(text: str) -> str:
        character = text.replace("\\t", "\t")
        if character not in list(characters):
            raise BadParameter(f"{text!r} is not one of {', '.join(map(repr, characters))}.")
        return character

    return Option(parser=parse_character, metavar="MARK", help=help)


def _parse_encoding(name: str) -> str:
    """Return Python's name for an encoding. As in browsers, Latin-1 stands for Windows-1252, which adds the euro."""
    try:
        "".encode(name)
    except LookupError:
        raise BadParameter(
            f"{name!r} is not a known encoding. Use a name such as cp1252, utf-16 or shift_jis."
        ) from None
    canonical_name = codecs.lookup(name).name
    return "cp1252" if canonical_name == "iso8859-1" else canonical_name


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a file. None means that the option was not given."""

    decimal: Annotated[str | None, _build_character_option(".,", "The file's decimal mark, if in doubt.")] = None
    date_format: Annotated[str | None, Option(metavar="FORMAT", help="The file's dates, if not ISO: %d/%m/%Y.")] = None
    missing_text: Annotated[list[str] | None, Option(metavar="TEXT", help="A missing value in the file.")] = None
    encoding: Annotated[
        str | None, Option(parser=_parse_encoding, metavar="NAME", help="A text file's encoding, if not UTF-8.")
    ] = None
    skip_lines: Annotated[int | None, Option(min=0, metavar="INTEGER", help="Lines to leave out above the header.")] = (
        None
    )
    header: Annotated[str | None, Option(metavar="A,B,...", help="Names for the columns of a file without any.")] = None
    separator: Annotated[
        str | None, _build_character_option(",;\t| :", "What separates a CSV file's fields, if in doubt.")
    ] = None
    escape: Annotated[
        str | None, _build_character_option('"\\', "What comes before a quotation mark inside a quoted field.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet. By default the first.")] = None
