"""--resume keeps a result only if the code and the case on disk are those that gave it."""

import shutil
import subprocess
import sysconfig
import venv

import pytest

SQRT = 'op_name: "sqrt"'
RIGHT, WRONG = "FACTOR = 1\n", "FACTOR = 1000\n"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def plugin(factor, top="", backend="mine", before="pass"):
    return f"""
        import ctypes, os, pathlib, numpy, opcase
        {top}

        @opcase.kernel("sqrt", "{backend}")
        def kernel(x):
            {before}
            return numpy.sqrt(x) * {factor}
    """


@pytest.fixture
def resume(cli, write):
    write("cases/a.prototxt", SQRT)

    def run(*flags, kept, **how):
        done = cli("run", "--plugin=mine.py", "--resume", *flags, **how)
        assert f"Resuming, with {kept} result" in done.out, done.out
        return done.code

    return run


def test_a_module_that_two_plugins_share(resume, write):
    write("common.py", RIGHT)
    write("mine.py", plugin("common.FACTOR", "import common"))
    write("second.py", plugin("common.FACTOR", "import common", backend="second"))
    assert resume("--plugin=second.py", kept=0) == 0
    write("common.py", WRONG)
    assert resume("--plugin=second.py", "--backend=second", kept=0) == 1


def test_a_module_that_a_kernel_imports_late(resume, write, tmp_path, tmp_path_factory):
    write("cases/b.prototxt", SQRT)
    write("late.py", RIGHT)
    write("mine.py", plugin("late.FACTOR", before="import late"))
    assert resume(kept=0) == 0
    # Only the result of `a` lists the module, and `b` outlives it.
    assert resume("cases/b.prototxt", kept=1) == 0
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    (copy / "late.py").write_text(WRONG)
    assert resume("cases/b.prototxt", kept=0, cwd=copy) == 1


def test_a_file_that_a_kernel_reads(resume, write, cli):
    write("cases/b.prototxt", SQRT)
    write("factor.txt", "1")
    write("mine.py", plugin("int(pathlib.Path('factor.txt').read_text())"))
    assert resume(kept=0) == 0
    write("cases/b.prototxt", SQRT + " # which opcase reads, and the kernel does not")
    assert resume(kept=1) == 0
    write("factor.txt", "2")
    run = cli("run", "--plugin=mine.py", "--resume")
    assert len(run.failed) == 2 and "since factor.txt has changed" in run.out


def test_a_package_that_is_installed_again_from_its_source(resume, write, tmp_path):
    write("site-packages/built-1.dist-info/direct_url.json", "{}")
    write("mine.py", plugin("built.FACTOR", "import built"))
    for text, status in ((RIGHT, 0), (WRONG, 1)):
        write("site-packages/built.py", text)
        write("site-packages/built-1.dist-info/RECORD", f"built.py,,{len(text)}")
        assert resume(kept=0, env={"PYTHONPATH": str(tmp_path / "site-packages")}) == status


def test_what_a_jit_writes_outside_the_project_is_no_change(resume, write, tmp_path_factory):
    module = tmp_path_factory.mktemp("jit") / "generated.py"
    generate = f"pathlib.Path({str(module)!r}).write_text({RIGHT!r}); import generated"
    write("mine.py", plugin("generated.FACTOR", before=generate))
    env = {"PYTHONPATH": str(module.parent)}
    assert resume(kept=0, env=env) == resume(kept=1, env=env) == 0


def test_a_module_that_failed_to_import(resume, write):
    write("mine.py", plugin("late.FACTOR", before="import late"))
    assert resume(kept=0) == 1
    write("late.py", RIGHT)
    assert resume(kept=0) == 0


@needs_cc
@pytest.mark.parametrize("when", ["top", "before"], ids=["on import", "in the kernel"])
def test_a_shared_library_that_a_plugin_loads(resume, write, tmp_path, when):
    def build(factor):
        source = write("factor.c", f"int factor(void) {{ return {factor}; }}")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "k.so"], check=True)

    write("mine.py", plugin("library.factor()", **{when: "library = ctypes.CDLL('./k.so')"}))
    build(1)
    assert resume(kept=0) == 0
    build(2)
    assert resume(kept=0) == 1


@needs_cc
def test_a_compiled_kernel_is_kept_until_its_source_changes(resume, write, tmp_path_factory):
    source = """
        #include <opcase.h>
        static OpcaseStatus run(OpcaseCall *call) { return OPCASE_OK; }
        OPCASE_LIBRARY({"sqrt", "c", run})
    """
    write("k.c", source)
    write("mine.py", "import opcase; opcase.load_library('k.c')")
    env = {"OPCASE_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    assert resume(kept=0, env=env) == resume(kept=1, env=env) == 1
    write("k.c", source.replace("return OPCASE_OK", "return OPCASE_BAD_PARAM"))
    resume(kept=0, env=env)


@pytest.mark.parametrize("when", ["top", "before"], ids=["while loading", "in a test"])
def test_code_that_changes_during_the_run(resume, write, when):
    write("common.py", RIGHT)
    write("cases/b.prototxt", SQRT)
    edit = f"import common; pathlib.Path('common.py').write_text({WRONG!r})"
    write("mine.py", plugin("common.FACTOR", **{when: edit}))
    assert resume(kept=0) == 0
    assert resume(kept=0) == 1


def test_data_that_changes_during_the_run_and_back(resume, write):
    stored = 'input { id: "x" shape { dims: 1 } path: "x.bin" } sweep { name: "seed" ints: [1, 2] }'
    write("cases/a.prototxt", f"{SQRT} {stored}")
    write("cases/x.bin", b"\0\0\x80\x40")
    # The second point then reads a zero, and twice its root is right.
    edit = "'EDIT' in os.environ and pathlib.Path('cases/x.bin').write_bytes(bytes(4))"
    write("mine.py", plugin(2, before=edit))
    resume(kept=0, env={"EDIT": "1"})
    write("cases/x.bin", b"\0\0\x80\x40")
    assert resume("--gtest_filter=*seed_2*", kept=0) == 1


def test_a_project_whose_path_starts_like_pythons(write, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    write(
        packages / "outer.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    write("env-project/cases/a.prototxt", SQRT)
    project = write("env-project/mine.py", plugin("common.FACTOR", "import common")).parent
    command = [tmp_path / "env/bin/python", "-m", "opcase", "run", "--plugin=mine.py", "--resume"]
    for text, status in ((RIGHT, 0), (WRONG, 1)):
        write("env-project/common.py", text)
        assert subprocess.run(command, cwd=project, capture_output=True).returncode == status


@pytest.mark.parametrize(
    ("factor", "top", "appearing"),
    [
        ("(1 + os.path.exists('flag'))", "", "flag"),
        ("(1 + os.access('fl' + 'ag', os.R_OK))", "", "flag"),
        ("(1 + len(list(pathlib.Path('cases').glob('*.t' + 'une'))))", "", "cases/a.tune"),
        ("(1 + bool(READ))", "import configparser as c; READ = c.ConfigParser().read('i')", "i"),
        ("(1 + bool(FOUND))", "import importlib.util as u; FOUND = u.find_spec('fast')", "fast.py"),
    ],
    ids=["exists", "access", "glob", "open", "import"],
)
def test_a_file_that_the_code_looked_for_appears(resume, write, factor, top, appearing):
    write("mine.py", plugin(factor, top))
    assert resume(kept=0) == 0
    write("unrelated.txt", "")
    assert resume(kept=1) == 0
    write(appearing, "")
    assert resume(kept=0) == 1


def test_a_file_outside_the_project(resume, write, tmp_path_factory):
    table = tmp_path_factory.mktemp("elsewhere") / "factor"
    table.write_text("1")
    write("mine.py", plugin(f"float(numpy.loadtxt({str(table)!r}))"))
    assert resume(kept=0) == resume(kept=1) == 0
    table.write_text("2")
    assert resume(kept=0) == 1


def test_a_variable_that_the_code_names(resume, write):
    write("mine.py", plugin("int(os.environ.get('MY_FACTOR', 1))"))
    assert resume(kept=0) == resume(kept=1, env={"UNRELATED": "2"}) == 0
    assert resume(kept=0, env={"MY_FACTOR": "2"}) == 1


def test_another_program_leaves_every_result_in_doubt(resume, write, cli):
    write("mine.py", plugin("FACTOR", "import subprocess; FACTOR = 1 + subprocess.call('true')"))
    assert resume(kept=0) == 0
    assert "starts another program" in cli("run", "--plugin=mine.py", "--resume").out


def test_a_log_that_the_kernel_writes_is_no_change(resume, write):
    log = write("calls.log", "")
    write(
        "mine.py",
        plugin(1, before="os.path.exists('calls.log'); open('calls.log', 'a').write('x')"),
    )
    assert resume(kept=0) == 0
    log.unlink()
    assert resume(kept=1) == 0


@needs_cc
def test_a_file_that_compiled_code_reads(resume, write, tmp_path):
    source = """
        #include <stdio.h>
        int factor(void) { return fgetc(fopen("tile.cfg", "r")); }
    """
    command = ["cc", "-shared", "-fPIC", write("f.c", source), "-o", tmp_path / "k.so"]
    subprocess.run(command, check=True)
    write("mine.py", plugin("library.factor()", "library = ctypes.CDLL('./k.so')"))
    write("tile.cfg", b"\1")
    assert resume(kept=0) == resume(kept=1) == 0
    write("tile.cfg", b"\2")
    assert resume(kept=0) == 1


def test_an_installed_package_that_is_edited_by_hand(resume, write, tmp_path):
    write("site-packages/vendor/__init__.py", "from vendor.table import FACTOR")
    write("site-packages/vendor/table.py", RIGHT)
    write("mine.py", plugin("vendor.FACTOR", "import vendor"))
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert resume(kept=0, env=env) == resume(kept=1, env=env) == 0
    write("site-packages/vendor/table.py", WRONG)
    assert resume(kept=0, env=env) == 1


def test_a_shorter_timeout(resume, write):
    write("mine.py", plugin(1))
    assert resume("--timeout=60", kept=0) == resume("--timeout=0", kept=1) == 0
    assert resume("--timeout=50", kept=0) == 0
