"""Reserving and filling matrices, and their products."""

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.cpu import linear, panels
from ullage_kernels.cpu.calls.launcher import Launcher, address
from ullage_kernels.cpu.functions import ACTIVATION_CODES, NO_ACTIVATION
from ullage_kernels.cpu.language.compiling import compiled
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.linear_tiles import Product
from ullage_kernels.cpu.panels import GROUP_SIZE
from ullage_kernels.formats import MatrixFormat
from ullage_kernels.operands import Activation, Matrix
from ullage_kernels.quantized_rows import QuantizedRows
from ullage_kernels.scratch import Reserve


class MatrixCalls(Launcher):
    def matrix(
        self,
        reserve: Reserve,
        name: str,
        shape: tuple[int, ...],
        format: MatrixFormat,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Matrix:
        *stack, rows, columns = shape
        panel_shape, groups = (*stack, -(-rows // PANEL)), -(-columns // GROUP_SIZE)
        if not isinstance(format, torch.dtype):
            values = reserve(name, (*panel_shape, groups * GROUP_SIZE // 2, PANEL, 2), torch.int8)
            scales = reserve(f"{name}.scales", (*panel_shape, groups, PANEL), torch.float16)
            self._require_int16_inputs(self.bounds.max_tokens, columns)
        else:
            values, scales = reserve(name, (*panel_shape, columns, PANEL), format), None
        offsets = reserve(f"{name}.bias", (*stack, rows), self.activation_dtype) if bias else None
        return Matrix(rows, columns, gated, format, values, offsets, () if scales is None else (scales,))

    def store(self, matrix: Matrix, first_row: int, rows: Tensor | QuantizedRows) -> None:
        assert 0 <= first_row <= matrix.rows - len(rows)
        if isinstance(rows, Tensor):
            parts = [(matrix.values, rows.to(matrix.values.dtype))]
        else:
            values, scales = (rows.codes ^ 128).view(torch.int8), rows.factors[0]
            padded = functional.pad(values, (0, -matrix.columns % GROUP_SIZE))
            parts = [(matrix.values, padded), (matrix.factors[0], scales)]
        for target, part in parts:
            source = part.contiguous()
            job = panels.PackJob(
                source.data_ptr(),
                target.data_ptr(),
                first_row,
                len(source),
                target.shape[1],
                matrix.rows // 2 if matrix.gated else 0,
                target.dtype == torch.bfloat16,
                self._pool.address,
            )
            compiled(panels.pack, torch.int32 if target.dtype == torch.float32 else torch.int16)(job)

    def embed(self, table: Matrix, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        assert ids.dtype == torch.int32 and ids.is_contiguous()
        job = panels.EmbedJob(
            ids.data_ptr(),
            out.data_ptr(),
            ids.shape[0],
            table.values.data_ptr(),
            address(next(iter(table.factors), None)),
            table.rows,
            table.columns,
            table.rows // 2 if table.gated else 0,
            table.values.dtype == torch.bfloat16,
            first_id,
            scale,
        )
        self._run(compiled(panels.embed, table.values.dtype), job)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply_matrix(x, matrix, NO_ACTIVATION, out.data_ptr())

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, out: Tensor) -> None:
        self._multiply_matrix(x, matrix, ACTIVATION_CODES[activation], out.data_ptr())

    def _require_int16_inputs(self, row_count: int, columns: int) -> None:
        self._require("int16 inputs.values", row_count * -(-columns // GROUP_SIZE) * GROUP_SIZE, torch.int16)
        self._require("int16 inputs.scales", row_count, torch.float32)

    def _multiply_matrix(self, x: Tensor, matrix: Matrix, activation: int, out: int) -> None:
        token_count, columns = x.shape
        assert columns == matrix.columns and (not matrix.factors or token_count <= self.bounds.max_tokens)
        product = self._product(x.data_ptr(), token_count, matrix, activation, out)
        job = linear.MultiplyJob(product, 1, 0, self._pool.address)
        self._run(compiled(linear.multiply, matrix.values.dtype), job)

    def _multiply_stack(
        self,
        x: int,
        row_count: int,
        stack: Matrix,
        out: int,
        activation: int = NO_ACTIVATION,
        starts: int = 0,
    ) -> None:
        """Each matrix takes its own run of the rows of x: as `starts` lists them, or else an equal run."""
        product = self._product(x, row_count, stack, activation, out)
        job = linear.MultiplyJob(product, stack.values.shape[0], starts, self._pool.address)
        self._run(compiled(linear.multiply, stack.values.dtype), job)

    def _product(self, x: int, token_count: int, matrix: Matrix, activation: int, out: int) -> Product:
        scales = next(iter(matrix.factors), None)
        return Product(
            x,
            out,
            token_count,
            activation,
            matrix.values.data_ptr(),
            address(scales),
            address(matrix.bias),
            matrix.rows,
            matrix.columns,
            matrix.gated,
            0 if scales is None else self._addresses["int16 inputs.values"],
            0 if scales is None else self._addresses["int16 inputs.scales"],
        )
