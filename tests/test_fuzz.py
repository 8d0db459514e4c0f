"""Whatever a reader is given, it answers with a result or an OpkilnError."""

import contextlib
import random
import re
from pathlib import Path

import pytest

from opkiln import OpkilnError
from opkiln.sim.bang import rewrite as bang
from opkiln.sim.cuda import rewrite as cuda
from opkiln.workbench.batch.sheet import Sheet
from opkiln.workbench.support.selection import shapes_named
from opkiln.workbench.user_code.loading.signatures import PreprocessedSource, functions_of, loops_of

CODE = """
typedef unsigned int word; using real = float;
namespace a {
template <class T, int N> __global__ void __launch_bounds__(64) k(T* x, int n=2) {
  extern __shared__ alignas(16) float tile[]; __shared__ int a[4], b;
  for (int i = 0; i < n; ++i) while (x[i] > 1) { x[i] >>= 1; asm volatile(""); }
  asm("{ .reg .pred p; L: setp.ne.b32 p, %1, 0; @!p bra L; ld.v2.f32 {%0, _}, [%1+8]; }"
      : "=f"(x[0]) : "l"(x));
} }
__mlu_entry__ void m(float* x) {
  __nram__ float a[8] = {1}, *b; __mlu_shared__ int c; asm("sync;"); }
extern "C" void solve(const real* __restrict__ x, word n[3]) {
  a::k<float, (1 > 2)><<<dim3(1, 2), 64, 0>>>(x); (*table[0])<<<1, 1>>>(R"x(")x", '"');
  cnrtInvokeKernel((void*)&m, m<1>, __func__);
}
"""
READERS = {
    "cuda": lambda source: cuda.rewrite(source, True),
    "bang": lambda source: bang.rewrite(source, 592),
    "functions": functions_of,
    "loops": loops_of,
}


@pytest.fixture
def mutants(pytestconfig):
    """A text with a few of its pieces dropped, repeated or replaced, or cut short."""

    def mutants(text, extra=()):
        pieces, chance = re.findall(r"\w+|\W", text), random.Random(0)
        choices = [*dict.fromkeys(pieces), *extra]
        for _ in range(5000 if pytestconfig.getoption("--full") else 500):
            some = pieces[: chance.choice([None, None, chance.randrange(len(pieces))])]
            for _ in range(chance.randint(1, 4)):
                at = chance.randint(0, len(some))
                end = at + chance.choice([0, 1, 1, 3, 20])
                some[at:end] = chance.choices(choices, k=chance.randint(0, 3))
            yield "".join(some)

    return mutants


def source_of(text):
    return PreprocessedSource(f'# 1 "fuzz.cu"\n{text}')


def assert_both_outcomes(read, texts):
    outcomes = set()
    for text in texts:
        outcome = "refused"
        with contextlib.suppress(OpkilnError):
            read(text)
            outcome = "read"
        outcomes.add(outcome)
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("reader", READERS)
def test_code(mutants, reader):
    READERS[reader](source_of(CODE))
    extra = ["\\", "operator", "static", "__attribute__", '\n# 7 "\\x"\n', "\u4e2d"]
    assert_both_outcomes(lambda text: READERS[reader](source_of(text)), mutants(CODE, extra))


@pytest.mark.parametrize(
    "reader, piece",
    [("cuda", "__global__ "), ("bang", "__nram__ "), ("loops", "for (a) ")],
)
def test_code_that_would_take_quadratic_time_is_refused(reader, piece):
    with pytest.raises(OpkilnError, match=r"fuzz.cu:1: error: .* statements never end"):
        READERS[reader](source_of(piece * 2000))


def test_a_file_name_is_read_as_the_preprocessor_spells_it():
    source = PreprocessedSource('# 4 "a\\\\b \\"\\344\\270\\255\u6587.cu"\nint')
    assert tuple(source.place(0)) == ('a\\b "\u4e2d\u6587.cu', 4)


def test_shapes(mutants):
    texts = mutants("(2^3..2^10:4 x 25M, 1k..64k:4)", ["0", "9" * 30, "-", "\u0663", "\u00b2"])
    assert_both_outcomes(lambda text: shapes_named([text]), texts)


def test_sheets(mutants, tmp_path):
    def read(text):
        (tmp_path / "a.csv").write_text(text, "utf-8")
        sheet = Sheet(tmp_path / "a.csv")
        assert all(isinstance(sheet.path_of(line.file, "file"), Path) for line in sheet)

    text = 'Week 1\nname,Problem,file\n"A, ""B""",relu,a\\b.cu\n\n,softmax,"c\nd.py"\n'
    assert_both_outcomes(read, mutants(text, ["\0", "\r", ";", "\t", "\ufeff", "x" * 200_000]))
