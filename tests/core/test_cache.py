"""The disk cache and the host compiler."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import script

from opkiln.core import cache, host_compiler
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.sources import joined


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "a cache 缓存"))
    return cache.cache_dir()


def test_an_entry_is_built_once_for_each_key(folder):
    assert cache.cached("host", ["a", "b"], lambda: b"first") == b"first"
    assert cache.cached("host", ["a", "b"], lambda: b"second") == b"first"
    assert cache.cached("host", ["ab"], lambda: b"third") == b"third"
    assert len(list((folder / "host").iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"\0"]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, damage):
    cache.cached("host", ["key"], lambda: b"payload")
    (entry,) = (folder / "host").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("host", ["key"], lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached("host", ["key"], lambda: b"again") == b"rebuilt"


def test_a_failed_build_leaves_nothing_that_blocks_the_next(folder):
    with pytest.raises(ZeroDivisionError):
        cache.cached("host", ["key"], lambda: 1 / 0)
    assert cache.cached("host", ["key"], lambda: b"built") == b"built"


def test_racing_writers_only_ever_give_whole_entries(folder):
    def get(number):
        return cache.cached("host", [str(number // 8)], lambda: bytes([number // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert [set(entry) for entry in pool.map(get, range(160))] == [{n // 8} for n in range(160)]
    assert len(list((folder / "host").iterdir())) == 20


def test_an_unwritable_cache_is_one_warning(folder):
    folder.write_text("a file, where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        library = host_compiler.build_library('extern "C" int seven() { return 7; }', [])
        assert cache.cached("host", ["key"], lambda: b"built") == b"built"
    assert library.seven() == 7
    assert ["OPKILN_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("OPKILN_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, expected in [
        ("/elsewhere", "/elsewhere"),
        ("", f"{tmp_path}/.cache"),
        ("rel", f"{tmp_path}/.cache"),
    ]:
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert str(cache.cache_dir()) == f"{expected}/opkiln"


@pytest.mark.full
def test_a_second_process_compiles_nothing(folder, tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\necho ran >> "{log}"\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o755)
    code = "for n in (3, 500, 70): assert ok.relu(torch.ones(n)).sum() == n"
    script(code, CXX=compiler)
    script(code, CXX=compiler)
    assert log.read_text() == "ran\n" * 2  # the kernel, and the native executor


def test_flags_and_the_processor_are_in_the_key(folder, monkeypatch):
    source = 'extern "C" int value() { return N; }'
    assert [host_compiler.build_library(source, [f"-DN={n}"]).value() for n in (1, 2)] == [1, 2]
    monkeypatch.setattr(host_compiler, "cpu_facts", lambda: {"flags": "another processor"})
    host_compiler.build_library(source, ["-DN=1"])
    assert len(list((folder / "host").iterdir())) == 3


def test_no_compiler_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(OpkilnError, match=r"CXX='no-such-compiler' names no C\+\+ compiler"):
        host_compiler.find_compiler()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(OpkilnError, match=r"no C\+\+ compiler found; install g\+\+"):
        host_compiler.find_compiler()


@pytest.mark.full
def test_zig_builds_the_kernels_where_there_is_no_system_compiler(folder):
    pytest.importorskip("ziglang")
    code = """
        x = torch.randn(300, 300)
        torch.testing.assert_close(ok.softmax(x), x.softmax(-1))
        torch.testing.assert_close(ok.silu(x.half()), torch.nn.functional.silu(x.half()))
        torch.testing.assert_close(ok.sum(x, 0), x.sum(0), atol=1e-4, rtol=0)
        assert torch.equal(ok.transpose(x), x.T)
    """
    script(code, PATH=os.devnull, CXX="")


def test_errors_point_at_the_file_and_line_through_includes(folder, tmp_path):
    home = tmp_path / 'odd "name" 目录'
    home.mkdir()
    (home / "a.h").write_bytes(b"\xef\xbb\xbf#pragma once\r\nint a;\r\n")
    (home / "main.cpp").write_text('#include "a.h"\n#include "a.h"\nint b = nonsense;\n')
    with pytest.raises(CompileError, match=r"目录/main\.cpp:3"):
        host_compiler.build_library(joined((home / "main.cpp",), ()), [])
