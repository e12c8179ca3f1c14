"""SSIM in Triton: one launch for each axis, forward and backward, with no atomics.

Forward, `blur_rows` takes the moments of `s = x + y` and `d = x - y` along the rows, and `score`
along the columns. That also stores three or four maps of derivatives. Backward spreads those over
the pixels of each window, in the opposite order. For its depth, a volume is `(1, D, H * W)`.

Arguments that several kernels take:
    pred, target, valid, weight, grad: `(pointer, *strides)` as `(B, C, D, H, W)`, or None.
    size: The images' `(C, D, H, W)`. A plane is one channel of one sample.
    shape: The `(D, H, W)` that the kernel writes. Each program takes one tile of one slice.
    source, out: Contiguous `(planes, maps, D, H, W)`, in the dtype to compute in.
    levels: Each plane's typical `s` and `d`. Moments about 0 would cancel in bright, flat images.
    PLAN: The `Plan`, which is fixed when a kernel is compiled.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(32)
_SAMPLES = tl.constexpr(128)


@triton.jit
def _tile(shape):
    """This program's plane, slice, rows and columns; and which of those lie inside `shape`."""
    index = tl.program_id(0)
    across, down = tl.cdiv(shape[2], COLUMNS), tl.cdiv(shape[1], ROWS)
    columns = index % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = index // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    slices = index // (across * down)
    inside = (rows < shape[1]) & (columns < shape[2])
    z = tl.full((1, 1), slices % shape[0], tl.int32)
    return (slices // shape[0]).to(tl.int64), z, rows, columns, inside


@triton.jit
def _in_image(image, size, plane, z, rows, columns):
    start = image[0] + plane // size[0] * image[1] + plane % size[0] * image[2]
    start += z.to(tl.int64) * image[3]
    return start + rows.to(tl.int64) * image[4] + columns.to(tl.int64) * image[5]


@triton.jit
def _in_buffer(buffer, shape, index, z, rows, columns):
    """Pointers into map `index`, counted over all planes."""
    return buffer + (index * shape[0] + z) * shape[1] * shape[2] + (rows * shape[2] + columns)


@triton.jit
def _pixels(pred, target, valid, size, plane, z, rows, columns, inside, DTYPE: tl.constexpr):
    """`s`, `d` and whether they count. What is not `inside` counts, and is 0."""
    x = tl.load(_in_image(pred, size, plane, z, rows, columns), inside, 0).to(DTYPE)
    y = tl.load(_in_image(target, size, plane, z, rows, columns), inside, 0).to(DTYPE)
    counts = tl.full(x.shape, 1, tl.int1)
    if valid is not None:
        counts = tl.load(_in_image(valid, size, plane, z, rows, columns), inside, 1) != 0
    return x + y, x - y, counts


@triton.jit
def _unpadded(index, length, PLAN: tl.constexpr):
    """The pixel that an index in the border stands for, and whether there is one."""
    if PLAN.reflects:
        index = tl.minimum(tl.abs(index), 2 * (length - 1) - tl.abs(index))
    return index, (index >= 0) & (index < length)


@triton.jit
def _levels(pred, target, valid, size, plane, DTYPE: tl.constexpr):
    """The means of `s` and `d` on a lattice of pixels, which every program of a plane agrees on."""
    steps = tl.arange(0, _SAMPLES)
    z, rows = steps * size[1] // _SAMPLES, steps * 29 % _SAMPLES * size[2] // _SAMPLES
    columns = steps * 79 % _SAMPLES * size[3] // _SAMPLES
    s, d, counts = _pixels(pred, target, valid, size, plane, z, rows, columns, steps >= 0, DTYPE)
    count = tl.maximum(tl.sum(counts.to(DTYPE)), 1.0)
    return tl.sum(tl.where(counts, s, 0.0)) / count, tl.sum(tl.where(counts, d, 0.0)) / count


@triton.jit
def blur_rows(pred, target, valid, size, levels, out, shape, PLAN: tl.constexpr):
    """The blurs of `s`, `d`, their squares and the mask, for every row of the padded image."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    plane, z, rows, columns, inside = _tile(shape)
    level_s, level_d = _levels(pred, target, valid, size, plane, DTYPE)
    is_first = (z == 0) & (rows == 0) & (columns == 0)
    tl.store(levels + 2 * plane + 0 * (rows + columns), level_s, is_first)
    tl.store(levels + 2 * plane + 1 + 0 * (rows + columns), level_d, is_first)

    own_z, has_z = _unpadded(z - PLAN.depth_border, size[1], PLAN)
    own_rows, has_rows = _unpadded(rows - PLAN.border, size[2], PLAN)
    of_s = tl.zeros((ROWS, COLUMNS), DTYPE)
    of_d, of_ss, of_dd, coverage = of_s, of_s, of_s, of_s
    for i in tl.static_range(2 * PLAN.margin + 1):
        own_columns, has_columns = _unpadded(columns + (i - PLAN.border), size[3], PLAN)
        exists = has_z & has_rows & has_columns
        s, d, counts = _pixels(
            pred, target, valid, size, plane, own_z, own_rows, own_columns, exists, DTYPE
        )
        s, d = tl.where(counts, s - level_s, 0.0), tl.where(counts, d - level_d, 0.0)
        of_s, of_ss = of_s + PLAN.taps[i] * s, of_ss + PLAN.taps[i] * s * s
        of_d, of_dd = of_d + PLAN.taps[i] * d, of_dd + PLAN.taps[i] * d * d
        coverage += PLAN.taps[i] * counts.to(DTYPE)
    moments = of_s, of_d, of_ss, of_dd, coverage
    for k in tl.static_range(PLAN.moments):
        tl.store(
            _in_buffer(out, shape, plane * PLAN.moments + k, z, rows, columns), moments[k], inside
        )


@triton.jit
def _moment(source, shape, index, z, rows, columns, inside, PLAN: tl.constexpr):
    """The blur along the columns of a map that has a margin above and below `shape`."""
    padded = shape[0], shape[1] + 2 * PLAN.margin, shape[2]
    first = _in_buffer(source, padded, index, z, rows, columns)
    total = tl.zeros((ROWS, COLUMNS), source.dtype.element_ty)
    for i in tl.static_range(2 * PLAN.margin + 1):
        total += PLAN.taps[i] * tl.load(first, inside, 0)
        first += shape[2]
    return total


@triton.jit
def blur_columns(source, out, shape, PLAN: tl.constexpr):
    """Here each map of each plane counts as a plane."""
    index, z, rows, columns, inside = _tile(shape)
    blurred = _moment(source, shape, index, z, rows, columns, inside, PLAN)
    tl.store(_in_buffer(out, shape, index, z, rows, columns), blurred, inside)


@triton.jit
def score(
    source, valid, weight, size, levels, data_range, losses, sums, out, shape, PLAN: tl.constexpr
):
    """Each window's weighted loss into `losses`, or each tile's loss, count and weight into `sums`.

    `out`, unless it is None, gets the derivatives. With respect to one of its pixels, a window has
    `tap * (out[0] s + out[1] d + out[2])` in `x` and `tap * (out[0] s - out[1] d + out[3])` in `y`.
    """
    DTYPE: tl.constexpr = source.dtype.element_ty
    plane, z, rows, columns, inside = _tile(shape)
    first, scale = plane * PLAN.moments, 1.0
    if valid is not None:
        coverage = _moment(source, shape, first + 4, z, rows, columns, inside, PLAN)
        scale = 1 / tl.maximum(coverage, PLAN.least_coverage)
    mean_s = scale * _moment(source, shape, first, z, rows, columns, inside, PLAN)
    mean_d = scale * _moment(source, shape, first + 1, z, rows, columns, inside, PLAN)
    of_ss = scale * _moment(source, shape, first + 2, z, rows, columns, inside, PLAN)
    of_dd = scale * _moment(source, shape, first + 3, z, rows, columns, inside, PLAN)

    # Each of SSIM's two factors is `1 - 2 b / (a + b + c)`, with `a` of the sum and `b` of the
    # difference: first their variances, and then their squared means.
    unit = tl.full((), data_range, DTYPE) * data_range
    variance_d = tl.abs(of_dd - mean_d * mean_d)
    contrast = tl.abs(of_ss - mean_s * mean_s) + variance_d + 2 * 0.03**2 * unit
    gap = variance_d / contrast
    structure, luminance, by_mean_s, by_mean_d = 1 - 2 * gap, 1.0, 0.0, 0.0
    if PLAN.luminance:
        s, d = mean_s + tl.load(levels + 2 * plane), mean_d + tl.load(levels + 2 * plane + 1)
        brightness = s * s + d * d + 2 * 0.01**2 * unit
        shade = d * d / brightness
        luminance = 1 - 2 * shade
        by_mean_s = -4 * structure / brightness * shade * s
        by_mean_d = 4 * structure / brightness * (1 - shade) * d

    shift: tl.constexpr = PLAN.margin - PLAN.border
    centre_z, counts = z + (shift if PLAN.is_volume else 0), inside
    if valid is not None:
        centres = _in_image(valid, size, plane, centre_z, rows + shift, columns + shift)
        counts = tl.load(centres, inside, 0) != 0
    share = counts.to(DTYPE)
    if weight is not None:
        centres = _in_image(weight, size, plane, centre_z, rows + shift, columns + shift)
        share = tl.load(centres, counts, 0).to(DTYPE)
    # A product, so that a NaN at a valid pixel shows even if no window around it counts.
    loss = (1 - luminance * structure) * share
    if losses is not None:
        tl.store(_in_buffer(losses, shape, plane, z, rows, columns), loss, inside)
    else:
        own = sums + 3 * tl.program_id(0).to(tl.int64)
        tl.store(own, tl.sum(loss))
        tl.store(own + 1, tl.sum(counts.to(DTYPE)))
        tl.store(own + 2, tl.sum(share))

    if out is not None:
        by_s, by_d = -4 * luminance / contrast * gap, 4 * luminance / contrast * (1 - gap)
        rest_s, rest_d = by_mean_s - by_s * mean_s, by_mean_d - by_d * mean_d
        derivatives = by_s, by_d, rest_s + rest_d, rest_s - rest_d
        for k in tl.static_range(PLAN.derivatives):
            place = _in_buffer(out, shape, plane * PLAN.derivatives + k, z, rows, columns)
            tl.store(place, derivatives[k] * (share * scale), inside)


@triton.jit
def _mirrored_tap(distance, is_mirrored, DTYPE: tl.constexpr, PLAN: tl.constexpr):
    tap = PLAN.taps[PLAN.margin] * tl.exp(-PLAN.falloff * (distance * distance).to(DTYPE))
    return tl.where(is_mirrored & (distance <= PLAN.margin), tap, 0.0)


@triton.jit
def _spread(first, step, grad, grad_step, pixel, length, inside, PLAN: tl.constexpr):
    """The transpose of the padded blur along one axis, where `first` points at window 0."""
    DTYPE: tl.constexpr = first.dtype.element_ty
    shift: tl.constexpr = PLAN.margin - PLAN.border
    total = tl.zeros((ROWS, COLUMNS), DTYPE)
    for i in tl.static_range(2 * PLAN.margin + 1):
        centre = pixel + (i - PLAN.margin)
        exists = inside & (centre >= shift) & (centre < length - shift)
        window = (centre - shift).to(tl.int64)
        values = tl.load(first + window * step, exists, 0)
        if grad is not None:
            values *= tl.load(grad + window * grad_step, exists, 0)
        total += PLAN.taps[i] * values
        if PLAN.reflects:  # The window also holds the pixel's images in the two borders.
            last = length - 1
            before = _mirrored_tap(centre + pixel, pixel > 0, DTYPE, PLAN)
            after = _mirrored_tap(2 * last - centre - pixel, pixel < last, DTYPE, PLAN)
            total += (before + after) * values
    return total


@triton.jit
def spread_columns(source, grad, size, out, shape, PLAN: tl.constexpr):
    """`grad` is the upstream gradient of each window, or None if it is one for the whole plane."""
    plane, z, rows, columns, inside = _tile(shape)
    windows = shape[0], shape[1] - 2 * (PLAN.margin - PLAN.border), shape[2]
    for k in range(PLAN.derivatives):  # Unrolled, this would run out of registers.
        index = plane * PLAN.derivatives + k
        first = _in_buffer(source, windows, index, z, 0, columns)
        if grad is None:
            spread = _spread(first, shape[2], None, 0, rows, shape[1], inside, PLAN)
        else:
            upstream = _in_image(grad, size, plane, z, 0 * rows, columns)
            spread = _spread(first, shape[2], upstream, grad[4], rows, shape[1], inside, PLAN)
        tl.store(_in_buffer(out, shape, index, z, rows, columns), spread, inside)


@triton.jit
def _along_row(source, shape, index, z, rows, columns, inside, PLAN: tl.constexpr):
    windows = shape[0], shape[1], shape[2] - 2 * (PLAN.margin - PLAN.border)
    first = _in_buffer(source, windows, index, z, rows, 0)
    return _spread(first, 1, None, 0, columns, shape[2], inside, PLAN)


@triton.jit
def spread_rows(
    source, pred, target, valid, grad, size, levels, of_pred, of_target, shape, PLAN: tl.constexpr
):
    """The images' gradients. `grad` is each plane's upstream one, unless that has been applied."""
    DTYPE: tl.constexpr = source.dtype.element_ty
    plane, z, rows, columns, inside = _tile(shape)
    s, d, counts = _pixels(pred, target, valid, size, plane, z, rows, columns, inside, DTYPE)
    first, upstream = plane * PLAN.derivatives, 1.0
    if grad is not None:
        upstream = tl.load(_in_image(grad, size, plane, 0 * z, 0 * z, 0 * z))
    s, d = s - tl.load(levels + 2 * plane), d - tl.load(levels + 2 * plane + 1)
    by_s = s * _along_row(source, shape, first, z, rows, columns, inside, PLAN)
    by_d = d * _along_row(source, shape, first + 1, z, rows, columns, inside, PLAN)
    if of_pred is not None:
        slope = by_s + by_d + _along_row(source, shape, first + 2, z, rows, columns, inside, PLAN)
        place = _in_image(of_pred, size, plane, z, rows, columns)
        tl.store(place, tl.where(counts, upstream * slope, 0.0), inside)
    if of_target is not None:
        slope = by_s - by_d + _along_row(source, shape, first + 3, z, rows, columns, inside, PLAN)
        place = _in_image(of_target, size, plane, z, rows, columns)
        tl.store(place, tl.where(counts, upstream * slope, 0.0), inside)
