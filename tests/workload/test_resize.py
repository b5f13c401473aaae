import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xeforge._core.calls import Call, TensorSpec
from xeforge._execution.workload.resize import places, resized, restrided


def tensor(number, shape, strides, values=None):
    extent = 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    dtype = "float32" if values is None else "int64"
    return TensorSpec(shape, strides, 0, dtype, number, number, extent, values=values)


def resize(call, changes):
    return resized(call, {place: changes.get(size, size) for place, size in places(call).items()})


@given(st.integers(1, 300), st.integers(1, 300))
def test_labels_stay_in_range_and_keep_their_ignored_ones(rows, classes):
    labels = np.array([5, -100, 999, 42] * 4)
    call = Call({"x": tensor(0, (16, 1000), (1000, 1)), "y": tensor(1, (16,), (1,), labels)})
    values = resize(call, {16: rows, 1000: classes}).tensors()["y"].values
    assert values.shape == (rows,) and ((values == -100) | (values >= 0) & (values < classes)).all()
    assert rows < 3 or -100 in values


@given(st.integers(2, 9), st.integers(1, 300))
def test_offsets_still_cut_the_whole_dimension(count, total):
    offsets = tensor(1, (4,), (1,), np.array([0, 100, 700, 1000]))
    values = (
        resize(Call({"x": tensor(0, (1000,), (1,)), "cu": offsets}), {4: count, 1000: total})
        .tensors()["cu"]
        .values
    )
    assert values[0] == 0 and values[-1] == total and (np.diff(values) >= 0).all()


def test_scalars_strides_and_aliases_follow():
    x = tensor(0, (64, 32), (1, 64))
    call = resize(
        Call({"x": x, "out": x, "rows": 64, "n": 2048, "col_stride": 64, "mode": 3}), {64: 5, 32: 7}
    )
    assert call.arguments["x"].strides == (1, 5) and call.arguments["x"] == call.arguments["out"]
    assert [call.arguments[name] for name in ("rows", "n", "col_stride", "mode")] == [5, 35, 5, 3]
    padded = restrided(call, "padded").arguments
    assert padded["col_stride"] == padded["x"].strides[1] > 5 and padded["rows"] == 5
