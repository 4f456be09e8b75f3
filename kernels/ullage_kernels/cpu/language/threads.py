"""Shares a kernel's tasks among the threads of Numba's threading layer."""

import logging
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ullage_kernels.cpu.language.pointers import I8, I64, call_llvm, primitive

_ADDRESS = I8.as_pointer()


@cache
def start_threads(wanted_count: int) -> int:
    """Load the threading layer, which must precede any kernel, and return how many threads to use."""
    if numba.config.THREADING_LAYER == "default":
        numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    pool_size = numba.get_num_threads()
    layer, log = numba.threading_layer(), logging.getLogger("ullage")
    count = wanted_count if layer == "omp" else min(wanted_count, pool_size)
    log.info("CPU kernels use %d threads of Numba's %s layer", count, layer)
    if layer != "omp":
        log.warning("Numba's %s layer makes decoding slow. Install libgomp to get the OpenMP layer.", layer)
    return count


@primitive
def in_parallel(typing: Any, function: Any, job: Any, task_count: Any, thread_count: Any) -> Any:
    """Call `function(job, task, thread)` for every task, and return when all are done.

    Each thread takes the next task when it is free, so a thread that loses its core delays one task only.
    `thread` is below `thread_count` and selects scratch. This enters the layer where `prange` does, without
    its seconds of compilation and its fixed schedule.
    """
    call = typing.resolve_function_type(function, (job, types.int64, types.int64), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tasks = args[2]
        threads = builder.select(builder.icmp_signed("<", tasks, args[3]), tasks, args[3])
        shared = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [args[1], tasks, I64(0), I64(0)])
        )
        worker = _worker(context, builder.module, shared.type, function, call)
        address, nothing = builder.bitcast(shared, _ADDRESS), _ADDRESS(None)
        with builder.if_else(builder.icmp_signed(">", threads, I64(1))) as (many, one):
            with many:
                dimensions = builder.bitcast(cgutils.alloca_once_value(builder, threads), _ADDRESS)
                entry = builder.bitcast(worker, _ADDRESS)
                arguments = entry, nothing, dimensions, nothing, address, I64(0), I64(0), threads
                call_llvm(builder, "numba_parallel_for", ir.VoidType(), *arguments)
            with one:
                builder.call(worker, [nothing, nothing, nothing, address])

    return types.none(function, job, types.int64, types.int64), emit


def _worker(context: Any, module: Any, shared_type: Any, function: Any, call: Any) -> Any:
    """Emit what each thread runs. Its last argument points to (job, task count, next task, next thread)."""
    worker = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [_ADDRESS] * 4), module.get_unique_name("worker")
    )
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    # Calls between routines return a status, so the loop needs a function with Numba's convention.
    loop_type = context.call_conv.get_function_type(types.none, [types.voidptr])
    loop = ir.Function(module, loop_type, module.get_unique_name("tasks"))
    loop.linkage = "internal"

    builder = ir.IRBuilder(worker.append_basic_block())
    context.call_conv.call_function(builder, loop, types.none, [types.voidptr], [worker.args[3]])
    builder.ret_void()

    builder = ir.IRBuilder(loop.append_basic_block())
    shared = builder.bitcast(context.call_conv.get_arguments(loop)[0], shared_type)
    job, task_count, next_task, next_thread = (cgutils.gep_inbounds(builder, shared, 0, i) for i in range(4))
    job, task_count = builder.load(job), builder.load(task_count)
    thread = builder.atomic_rmw("add", next_thread, I64(1), "monotonic")
    claim = loop.append_basic_block()
    builder.branch(claim)
    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", next_task, I64(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", task, task_count)):
        context.call_conv.return_native_none(builder)
    context.get_function(function, call)(builder, [job, task, thread])
    builder.branch(claim)
    return worker
