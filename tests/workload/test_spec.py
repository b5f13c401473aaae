import pytest

from xeforge._analysis.arithmetic import evaluate
from xeforge._core.errors import InputError
from xeforge._core.specs import SpecCase, SpecInput
from xeforge._execution.workload.spec import Spec

SPEC = """\
inputs:
  X:
    shape: [ROWS, 2*WIDTH]  # Größe
    dtype: float16
  IDS: {shape: [ROWS], dtype: int32, range: [0, WIDTH]}
inits:
  - dim: WIDTH
  - eps: EPS
ci:
  - &small
    params: [X]
    dims: {ROWS: 4, WIDTH: 8, EPS: 0.5}
bench-gpu:
  - <<: *small
    params: [IDS, X]
    dtype: bfloat16
    dims: {ROWS: 1024, WIDTH: 512, EPS: 1e-5}
    flop: "3*ROWS*WIDTH"
    rtol: 1e-2
    atol: 0.25
"""
INPUTS = (
    SpecInput("IDS", (1024,), "int32", (0, 512)),
    SpecInput("X", (1024, 1024), "bfloat16", None),
)
EXPECTED = SpecCase("bench-gpu", INPUTS, (("", 512), ("eps", 1e-5)), 3 * 1024 * 512, 0.01, 0.25)


def read(tmp_path, text, variants=()):
    (path := tmp_path / "spec.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    spec = Spec(path)
    return spec.cases(variants or [spec.default])


@pytest.mark.parametrize(
    "text",
    [
        SPEC,
        SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        f"---\n{SPEC}notes: {{by: another tool}}\n...",
        SPEC.replace("bfloat16", "torch.BFloat16").replace("1024", '"1024"'),
        SPEC.replace("bfloat16", "bf16").replace('"3*ROWS*WIDTH"', "3 * ROWS\n      * WIDTH"),
        SPEC.replace("  - <<", "    <<").replace("1024", "1_024").replace("512", "ROWS // 2"),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [EXPECTED]


def test_variants_are_chosen_by_name_or_by_the_specs_default(tmp_path):
    assert [str(c) for c in read(tmp_path, SPEC, ["ci", "bench-gpu"])] == ["ci", "bench-gpu"]
    (case,) = read(tmp_path, f"default_variant: ci\n{SPEC}")
    assert case.inputs == (SpecInput("X", (4, 16), "float16", None),)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("inputs:", "input:", "Did you mean inputs?"),
        ("flop:", "flops:", "Did you mean flop?"),
        ("[IDS, X]", "[IDS, x]", "Did you mean X?"),
        ("3*ROWS", "3*ROW", "bench-gpu: flop: unknown dim 'ROW' Did you mean ROWS?"),
        ("bfloat16", "bflaot16", "Did you mean bfloat16?"),
        ("inputs:", "default_variant: bench_gpu\ninputs:", "Did you mean bench-gpu?"),
        ("    rtol", "\trtol", "spec.yaml:19: not YAML"),
        ("ci:", "bench-gpu:", "spec.yaml:13: not YAML: bench-gpu is there twice"),
        ("0.25", "!!python/object/apply:os.getpid []", "not YAML"),
        ("0.25", "[" * 5000, "not YAML"),
        ("0.25", "-1", "atol cannot have -1"),
        ("1024", "-4", "its shape cannot be [-4]"),
        ("1024", "many", "the dim ROWS is 'many', not a number"),
        ("# Größe", "#" * (1 << 20), "larger than the limit of 1 MiB"),
        (SPEC, "", "it must be a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_spec_is_refused_with_its_place(tmp_path, old, new, said):
    with pytest.raises(InputError) as raised:
        read(tmp_path, SPEC.replace(old, new))
    assert said in f"{raised.value.message} {raised.value.hint}"


def test_a_formula_is_arithmetic():
    assert evaluate("2*M**2*(N + 1) // 4 - -M % 5 + N/2", {"M": 8, "N": 3}) == 127.5


@pytest.mark.parametrize(
    "formula",
    [
        "open('ran', 'w')",
        "M.real",
        "'x' * M",
        "9**9**9",
        "(-1)**0.5",
        "M/0",
        "1e999",
        "-" * 499 + "(",
        "M^2",
    ],
    ids=lambda value: value[:20],
)
def test_a_formula_is_never_code(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        evaluate(formula, {"M": 2})
    assert not list(tmp_path.iterdir())
