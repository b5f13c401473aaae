"""The target for what a GPU says of itself."""

from dataclasses import replace

import pytest

from xeforge._backends import catalogue

PEAKS = {"bandwidth_gbs", "matrix_tflops", "vector_tflops"}
WITHOUT_OCLOC = {"matrix_tflops": {}, "block_io": False}


def nvidia(product, arch, cores, **more):
    facts = {"family": "cuda", "product": product, "arch": arch, "cores": cores}
    return catalogue.attached(facts | more)


def intel(product, cores, sub_groups=(16, 32), **more):
    facts = {"family": "xpu", "product": product, "cores": cores, "sub_groups": sub_groups}
    return catalogue.attached(facts | more)


@pytest.mark.parametrize("name", catalogue.names())
def test_a_listed_card_has_its_listed_figures(name):
    card = catalogue.named(name)
    found = catalogue.attached(
        {f: getattr(card, f) for f in ("family", "product", "arch", "cores")}
    )
    assert found == replace(card, unconfirmed=tuple(f for f in card.unconfirmed if f != "cores"))


@pytest.mark.parametrize(
    ("product", "arch", "cores", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, 108, "a100"),
        ("NVIDIA A100 80GB PCIe", 80, 108, "a100"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 80, 14, "a100"),
        ("GRID A100D-40C", 80, 108, "a100"),
        ("NVIDIA H100 PCIe", 90, 114, "h100"),
        ("NVIDIA H100 NVL", 90, 132, "h100"),
        ("NVIDIA H200 NVL", 90, 132, "h200"),
        ("NVIDIA H20-3e", 90, 78, "h20"),
        ("NVIDIA GH200 144G HBM3e", 90, 132, "gh200"),
        ("NVIDIA GB200", 100, 152, "b200"),
        ("NVIDIA A10-24Q", 86, 72, "a10"),
        ("NVIDIA GeForce RTX 4090 D", 89, 114, "rtx4090"),
        ("NVIDIA A10G", 86, 80, "nvidia-a10g"),
        ("NVIDIA RTX A1000", 86, 18, "nvidia-rtx-a1000"),
        ("NVIDIA L40", 89, 142, "nvidia-l40"),
        ("NVIDIA H800", 90, 132, "nvidia-h800"),
        ("NVIDIA GeForce RTX 3090 Ti", 86, 84, "nvidia-geforce-rtx-3090-ti"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 89, 76, "nvidia-geforce-rtx-4090-laptop-gpu"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", 120, 82, "nvidia-geforce-rtx-5090-laptop-gpu"),
    ],
)
def test_a_variant_has_its_cards_name_and_no_other_gpu_has_known_peaks(product, arch, cores, name):
    found = nvidia(product, arch, cores)
    assert (found.name, found.product, found.cores) == (name, product, cores)
    assert set(found.unconfirmed) >= PEAKS and "cores" not in found.unconfirmed
    assert bool(found.sources) == (name in catalogue.names())


def test_the_common_cards_do_not_borrow_from_another_architecture():
    assert nvidia("NVIDIA GeForce RTX 5090", 120, 170).bandwidth_gbs == 1792
    assert "fp8" not in nvidia("NVIDIA GeForce RTX 3090", 86, 82).matrix_tflops
    assert nvidia("NVIDIA H20", 90, 78).matrix_tflops["fp16"] == 148


@pytest.mark.parametrize(
    ("product", "arch", "cores", "types", "warps", "blocks", "fp64_ratio"),
    [
        ("Tesla V100-SXM2-16GB", 70, 80, "", 64, 32, 2),
        ("NVIDIA T400", 75, 6, "", 32, 16, 32),
        ("NVIDIA A30", 80, 56, "fp16 bf16 tf32 int8 fp64", 64, 32, 2),
        ("NVIDIA RTX A1000", 86, 18, "fp16 bf16 tf32 int8", 48, 16, 64),
        ("NVIDIA L20", 89, 92, "fp16 bf16 tf32 fp8 int8", 48, 24, 64),
        ("NVIDIA B300 SXM6 AC", 103, 148, "fp16 bf16 tf32 fp8 int8", 64, 32, 64),
        ("NVIDIA GeForce RTX 5070", 120, 48, "fp16 bf16 tf32 fp8 int8", 48, 24, 64),
        ("NVIDIA GB10", 121, 48, "fp16 bf16 tf32 fp8 int8", 48, 24, 64),
    ],
)
def test_features_come_from_the_architecture(
    product, arch, cores, types, warps, blocks, fp64_ratio
):
    found = nvidia(product, arch, cores)
    assert list(found.matrix_tflops) == types.split()
    assert (found.arch, found.warps_per_core, found.blocks_per_core) == (arch, warps, blocks)
    assert found.vector_tflops / found.fp64_tflops == pytest.approx(fp64_ratio, rel=0.05)
    assert ("matrix_tflops" in found.unconfirmed) == bool(types)


def test_the_limits_of_an_unknown_architecture_are_unconfirmed():
    assert "warps_per_core" in nvidia("NVIDIA X1", 130, 100).unconfirmed
    assert "warps_per_core" not in nvidia("NVIDIA X1", 120, 100).unconfirmed


@pytest.mark.parametrize(
    ("product", "arch", "cores", "clock", "published"),
    [
        ("NVIDIA H100 PCIe", 90, 114, 1.755, 756),
        ("NVIDIA A40", 86, 84, 1.74, 149.7),
        ("NVIDIA GeForce RTX 3080", 86, 68, 1.71, 59.5),
    ],
)
def test_rates_follow_the_cores_and_the_clock(product, arch, cores, clock, published):
    found = nvidia(product, arch, cores, clock_ghz=clock)
    assert found.matrix_tflops["fp16"] == pytest.approx(published, rel=0.01)
    assert "matrix_tflops" in found.unconfirmed and "clock_ghz" not in found.unconfirmed


def test_the_drivers_bandwidth_is_known_unless_it_is_zero_or_that_of_a_slice():
    found = nvidia("NVIDIA A100-SXM4-40GB", 80, 108, bandwidth_gbs=1555)
    assert found.bandwidth_gbs == 1555 and "bandwidth_gbs" not in found.unconfirmed
    found = nvidia("NVIDIA A100-SXM4-40GB", 80, 108, bandwidth_gbs=0, clock_ghz=0)
    assert found.bandwidth_gbs > 0 < found.vector_tflops and "bandwidth_gbs" in found.unconfirmed
    found = nvidia("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80, 14, bandwidth_gbs=1555)
    assert "bandwidth_gbs" in found.unconfirmed


@pytest.mark.parametrize(
    ("product", "cores", "name"),
    [
        ("Intel(R) Arc(TM) B580 Graphics", 20, "b580"),
        ("Intel(R) Graphics [0xe20b]", 20, "b580"),
        ("Intel(R) Graphics [0xe211]", 20, "b60"),
        ("Intel(R) Graphics [0xe223]", 32, "b70"),
        ("Intel(R) Data Center GPU Max 1550", 64, "max1550"),
    ],
)
def test_a_listed_intel_gpu_keeps_its_matrix_units_when_torch_denies_them(product, cores, name):
    found = intel(product, cores, **WITHOUT_OCLOC)
    assert found.name == name and found.block_io and not PEAKS & set(found.unconfirmed)
    assert found.matrix_tflops == catalogue.named(name).matrix_tflops


def test_both_stacks_of_a_max_1550_as_one_device_are_a_variant():
    found = intel("Intel(R) Data Center GPU Max 1550", 128)
    assert (found.name, found.bandwidth_gbs) == ("max1550", 2 * 1638)
    assert set(found.unconfirmed) >= PEAKS


def test_an_unlisted_intel_gpu_has_the_features_of_its_architecture():
    b570 = intel("Intel(R) Arc(TM) B570 Graphics", 18, **WITHOUT_OCLOC)
    assert b570.block_io and b570.matrix_tflops and set(b570.unconfirmed) >= PEAKS
    a580 = intel("Intel(R) Arc(TM) A580 Graphics", 24, (8, 16, 32))
    assert a580.architectures == ("acm-g10",) and not (a580.matrix_tflops or a580.fp64_tflops)


def test_an_intel_gpu_whose_name_says_nothing_is_taken_at_its_word():
    name = "Intel(R) Arc(TM) Graphics"
    assert intel(name, 8).matrix_tflops and not intel(name, 8, **WITHOUT_OCLOC).matrix_tflops
    older = intel(name, 8, (8, 16, 32))
    assert older.fp64_tflops and not (older.matrix_tflops or older.block_io)
    assert not intel(name, 8, (8, 16, 32), fp64_tflops=0.0).fp64_tflops
