"""Devices that are declared in Python: what they check, and who is blamed when they fail."""

import ctypes

import numpy as np
import pytest

import opcase
from board import Block, Board, BoardWithDelays, absolute, view

PLUGIN = "import board; board.as_plugin()"


def queued(work):
    return lambda x, out: x.device.stream.append(lambda: work(x, out[0]))


def overruns(x, y):
    view(y, more=1)[...] = np.abs(view(x, more=1)) + 1
    view(y)[...] = np.abs(view(x))


def zeroes_its_input(x, y):
    view(y)[...] = np.abs(view(x))
    view(x)[...] = 0


def ignores_strides(x, y):
    dense = (np.ndarray(t.shape, t.dtype, t.handle.bytes, t.offset) for t in (x, y))
    np.abs(*dense)


def refuses_late(x, out):
    absolute(x, out=out)
    raise opcase.BadParam("too late")


@pytest.mark.parametrize(
    ("kernel", "cause", "words"),
    [
        (absolute, "", ""),
        (queued(overruns), "memory", "y was overrun by 4 bytes"),
        (queued(zeroes_its_input), "memory", "the input x was modified"),
        (queued(lambda x, y: None), "values", "never written"),
        (queued(ignores_strides), "memory", "with strided buffers"),
        (queued(lambda x, y: 1 / 0), "crash", "crashed on the device"),
        (refuses_late, "memory", "must leave the outputs untouched"),
        (lambda x, out: np.abs(view(x), out=view(out[0])), "values", "on the call's stream"),
        (lambda x: np.abs(x.to_host()), "", ""),
    ],
)
def test_a_kernels_fault_is_found_and_all_is_freed(on_device, declared, kernel, cause, words):
    name = declared(BoardWithDelays)
    verdict = on_device(name).run(kernel, device=name)
    assert verdict.cause == cause and words in verdict.message, verdict.message
    assert verdict.status != "skipped" and not BoardWithDelays.latest.live


def test_the_workspace_is_on_the_device_with_poison_and_bands(on_device, declared):
    def through(x, *, out, workspace, clears=True):
        scratch = workspace.handle.bytes[workspace.offset :][: 4 * x.size].view(np.float32)
        if clears:
            scratch[:] = 0
        view(out[0])[...] = scratch + np.abs(view(x))

    name = declared(Board)
    case = on_device(name)
    assert case.run(through, device=name, workspace=lambda dims: 4 * dims[0])
    short = case.run(through, device=name, workspace=lambda dims: 4 * dims[0] - 4)
    assert "the workspace was overrun by 4 bytes" in short.message
    dirty = case.run(through, device=name, workspace=lambda: 20, configs={"clears": [False]})
    assert "got nan" in dirty.message
    assert "workspace of -1 bytes" in case.run(through, device=name, workspace=lambda: -1).message
    with pytest.raises(opcase.UsageError, match="unknown name dim; did you mean dims"):
        case.run(through, device=name, workspace=lambda dim: 4)


@pytest.mark.parametrize("stated", [0, 1024])
def test_addresses_are_aligned_whatever_the_allocator_gives(on_device, declared, stated):
    class Crooked:
        alignment = stated
        held = {}  # noqa: RUF012

        def allocate(self, size):
            memory = np.empty(size + 4, np.uint8)
            self.held[memory.ctypes.data + 4] = memory
            return memory.ctypes.data + 4

        def free(self, address):
            del self.held[address]

        def copy_in(self, address, data):
            ctypes.memmove(address, data.ctypes.data, data.size)

        def copy_out(self, address, data):
            ctypes.memmove(data.ctypes.data, address, data.size)

        def synchronize(self):
            pass

    seen = set()

    def kernel(x, out):
        seen.add(x.address % (stated or 256))
        pointers = (ctypes.cast(t.address, ctypes.POINTER(ctypes.c_float)) for t in (x, *out))
        np.abs(*(np.ctypeslib.as_array(pointer, x.shape) for pointer in pointers))

    name = declared(Crooked)
    assert on_device(name).run(kernel, device=name, strides=False)
    assert seen == ({0} if stated else {0, 4})


def raising(message):
    def method(self, *arguments):
        raise RuntimeError(message)

    return method


def flips_a_bit(self, block, data):
    block.bytes[:] = data
    block.bytes[4100] ^= 1


def copies_half(self, block, data):
    data[: data.size // 2] = block.bytes[: data.size // 2]


def gives_one_block_twice(self, size):
    self.live = self.live or {Block(size)}
    self.free = lambda block: self.live.clear()
    return next(iter(self.live))


def fills_up(self, size):
    if self.live:
        raise MemoryError
    return Board.allocate(self, size)


@pytest.mark.parametrize(
    ("method", "broken", "words"),
    [
        ("copy_in", flips_a_bit, "other bytes than were copied in, before the kernel was called"),
        ("copy_out", copies_half, "other bytes than were copied in"),
        ("allocate", gives_one_block_twice, "its allocations overlap"),
        ("allocate", fills_up, "cannot allocate 8.5 KiB: MemoryError"),
        ("allocate", lambda self, size: None, "allocate returned None"),
        ("copy_in", raising("link down"), "failed in copy_in: link down"),
        ("synchronize", raising("link down"), "failed in synchronize: link down"),
    ],
)
def test_a_devices_fault_is_not_the_kernels(on_device, declared, method, broken, words):
    name = declared(Board)
    case = on_device(name)
    setattr(Board.latest, method, broken.__get__(Board.latest))
    verdict = case.run(absolute, device=name)
    assert verdict.cause == "device" and words in verdict.message, verdict.message
    assert not Board.latest.live


def test_a_copy_that_goes_wrong_after_the_call_is_not_the_kernels_fault(on_device, declared):
    def then_noise(x, out):
        def once(block, data):
            del x.device.copy_out
            data[:] = block.bytes ^ 1

        absolute(x, out=out)
        x.device.copy_out = once

    name = declared(Board)
    verdict = on_device(name).run(then_noise, device=name)
    assert verdict.cause == "device" and "on a second copy" in verdict.message


def test_a_failure_to_free_counts_unless_it_follows_from_a_crash(on_device, declared):
    name = declared(Board)
    case = on_device(name)
    Board.latest.free = lambda block: 1 / 0
    unchecked = on_device(name, settings='no-check = ["reruns"]')
    assert "failed in free" in unchecked.run(absolute, device=name).message
    assert case.run(queued(lambda x, y: 1 / 0), device=name).cause == "crash"


def test_a_device_that_cannot_work_is_one_message(on_device, declared):
    garbles = type("Garbles", (Board,), {"copy_in": flips_a_bit})
    with pytest.raises(opcase.UsageError, match=r"is not available: .* gave back other bytes"):
        on_device(declared(garbles))
    assert not garbles.latest.live
    with pytest.raises(opcase.UsageError, match="is not available: no board in slot 2"):
        on_device(f"{declared(Board)}:2")
    with pytest.raises(opcase.UsageError, match="no power of two up to 4096"):
        on_device(declared(type("Odd", (Board,), {"alignment": 48})))
    for spelling in ("board:one", "board:-1", "board:0,", "board:0,cuda:0"):
        with pytest.raises(opcase.UsageError, match="--device takes"):
            on_device(spelling)


def test_a_wrong_declaration_says_what_is_wrong():
    with pytest.raises(opcase.UsageError, match="lacks free and copy_in and copy_out and sync"):
        opcase.device("b")(type("Bare", (), {"allocate": print}))
    with pytest.raises(opcase.UsageError, match="needs both start_timer and stop_timer"):
        opcase.device("b")(type("Half", (Board,), {"start_timer": print}))
    with pytest.raises(opcase.UsageError, match="cannot be named 'cpu'"):
        opcase.device("cpu")(Board)
    with pytest.raises(opcase.UsageError, match="takes a name"):
        opcase.device(Board)
    with pytest.raises(opcase.UsageError, match="without an index"):
        opcase.kernel("abs", "b", device="board:1")(absolute)
    with pytest.raises(opcase.UsageError, match="workspace goes with device"):
        opcase.kernel("abs", "b", workspace=lambda: 4)(lambda x, workspace: x)


def test_a_kernel_for_another_device_is_skipped(on_device, declared):
    verdict = on_device(declared(Board)).run(absolute, device="board")
    assert (verdict.status, verdict.message) == ("skipped", "the kernel needs --device board")


def test_threads_may_call_a_kernel_at_once(on_device, declared):
    name = declared(Board)
    verdict = on_device(name, settings="thorough = true").run(absolute, device=name)
    assert verdict and not Board.latest.live, verdict.message


@pytest.fixture
def run(cli, write, without_torch):
    write("cases/a.prototxt", 'op_name: "abs" sweep { name: "dims" ints: [2, 3, 4, 5] }')
    plugin = write("plugin.py", PLUGIN)
    return lambda *flags, **env: cli("run", "--plugin", plugin, *flags, env=without_torch | env)


def test_workers_take_a_device_each_and_close_it(run, tmp_path):
    done = run("--device=board:0,board:1", "-j2", "--no-check=history", BOARD="second is bad")
    assert sorted((tmp_path / "closed.log").read_text().splitlines()) == ["0 0", "1 0"]
    assert {done.tests[name]["device"] for name in done.passed} == {"board:0"}
    assert {done.tests[name]["device"] for name in done.failed} == {"board:1"}
    assert "--device=board:1" in done.out and "--device=board:0" not in done.out


def test_a_lost_device_fails_one_test_and_the_report_is_kept(run):
    done = run("--device=board", BOARD="unplugs")
    assert (done.passed, done.failed) == (
        ["abs.a_dims_2/on_board"],
        ["abs.a_dims_3/on_board", "opcase.incomplete"],
    )
    assert done.code == 2 and "2 tests not run" in done.out
    assert done.out.count("--device board is not available: no board in slot 0") == 1
    assert done.tests[done.passed[0]]["not_run"] == "fence, stream"
    assert "Note: the check stream did not run in 1 test: the device has no stream" in done.out


def test_an_unknown_device_is_misuse(run):
    done = run("--device=bord")
    assert done.code == 2 and "unknown device bord; did you mean board?" in done.out


@pytest.mark.parametrize(
    ("forgotten", "words"), [("x", "some NaN, from poison"), ("y", "offset in it were ignored")]
)
def test_a_forgotten_offset_is_explained(on_device, declared, forgotten, words):
    def kernel(x, *, out):
        seen = {"x": view(x), "y": view(out[0])}
        handle = (x if forgotten == "x" else out[0]).handle
        seen[forgotten] = np.ndarray(x.shape, x.dtype, handle.bytes)
        np.abs(seen["x"], out=seen["y"])

    name = declared(Board)
    case = on_device(name, 'op_name: "abs" size { name: "dims" ints: 2000 }')
    assert words in case.run(kernel, device=name).message


def test_a_device_tensor_does_not_pass_for_an_array(on_device, declared):
    name = declared(Board)
    verdict = on_device(name).run(lambda x: x.ndim and np.abs(x), device=name)
    assert "to_host() gives a NumPy copy" in verdict.message
