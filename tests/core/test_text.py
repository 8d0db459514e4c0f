"""Text files in the encodings that people save them in."""

import pytest
from helpers import EXAMPLES

from opkiln import OpkilnError
from opkiln.core.text import read_text

CODE = (EXAMPLES / "cuda" / "transpose.cu").read_text()
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def read(tmp_path):
    def read(data, is_code=False):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", "source", 1 << 20, is_code)

    return read


@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize(
    "name, encoding",
    [
        *((name, "cp1252") for name in ("Müller", "François", "Søren Åberg")),
        *((name, "gb18030") for name in ("李雷", "王小明")),
        *(("Müller 李雷", encoding) for encoding in UNICODE),
    ],
)
def test_a_name_in_a_spreadsheet(read, name, encoding, others):
    text = f"problem,file,who\nrelu,a.py,{name}\n" + "relu,week3/b.py,Bob\n" * others
    assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["gb18030", *UNICODE])
def test_one_chinese_comment_in_a_program(read, encoding):
    text = f"{CODE}// 转置\n"
    assert read(text.encode(encoding), is_code=True) == text


@pytest.mark.parametrize("is_code", [False, True])
@pytest.mark.parametrize(
    "text", ["", "#\n", "±→€ ✓ 😀\n", "x²≤½\n", "((((" * 999, 'open(f, encoding="utf-16")\n']
)
def test_utf_8_is_read_as_utf_8_however_unlike_prose(read, text, is_code):
    assert read(text.encode(), is_code) == text


@pytest.mark.parametrize("data", [b"int main(){}\n\0", b"\x7fELF\2\1" + bytes(58), b"\x81 \x8d"])
def test_what_is_not_text_is_refused(read, data):
    with pytest.raises(OpkilnError, match="is not text"):
        read(data)
