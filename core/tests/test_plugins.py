"""Discovery, plugins that fail, the command, and what importing costs."""

import itertools
import json
import subprocess
import sys
import textwrap
import types
import warnings

import pytest
from typer.testing import CliRunner

import kernelry as kr
from kernelry.cli import make_app

HEADER = "import kernelry as kr\nfrom kernelry_cpu import CpuBackend\nKERNELRY_API = 1\n"
HALF_WAY = """
registry.register_backend("half", CpuBackend, priority=900)
registry.register_kernel("Sqrt", "cpu", lambda call, x: x, override=True)
registry.register_gradient("Sqrt", lambda *args: {}, override=True)
registry.copy_registered_kernels("cpu", "half")
"""


def registering(body):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return f"{HEADER}@kr.hookimpl\ndef kernelry_register(registry):\n{body}\n"


def command(*arguments):
    result = CliRunner().invoke(make_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("aaa", "raise ImportError('no libfoo')", "ImportError: no libfoo"),
        ("aaa", "import sys; sys.exit(3)", "SystemExit: 3"),
        ("aaa", registering(HALF_WAY + "raise OSError('half-way')"), "OSError: half-way"),
        ("zzz", registering(HALF_WAY + "raise OSError('half-way')"), "OSError: half-way"),
        ("aaa", registering(HALF_WAY + "kr.get_kernel('Sqrt', 'half'); 1 / 0"), "ZeroDivision"),
        ("aaa", registering(HALF_WAY + "registry.copy_registered_kernels('x', 'y')"), "'x'"),
        ("aaa", registering(HALF_WAY) + "KERNELRY_API = 2", "KERNELRY_API = 2"),
        ("aaa", registering(HALF_WAY) + "del KERNELRY_API", "KERNELRY_API = None"),
        ("zzz", registering(HALF_WAY) + "kr.kernel('Exp', 'cpu')(lambda call, x: x)", "already"),
        ("aaa", registering("registry.register_kernel('Sqrt', 'cpu', print)"), "already"),
        ("aaa", registering("registry.register_gradient('Sqrt', print)"), "already"),
        ("aaa", registering("registry.register_backend('cpu', print)"), "already"),
        ("aaa", registering("pass").replace("@kr.hookimpl", ""), "not marked @kr.hookimpl"),
        ("aaa", registering("pass").replace("_register", "_regster"), "mean kernelry_register"),
        ("aaa", registering("pass").replace("(registry)", "(registry, extra)"), "extra"),
        ("aaa", registering("yield").replace("hookimpl", "hookimpl(wrapper=True)"), "wrapper"),
        ("aaa", registering("yield").replace("hookimpl", "hookimpl(hookwrapper=True)"), "wrapper"),
    ],
    ids=itertools.count(),
)
def test_a_plugin_that_fails_is_rolled_back_whole_and_reported_once(install, name, source, cause):
    name = install(name, source)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kr.set_backend("cpu")
        assert kr.value_and_grad(kr.sqrt)(4.0) == (2, 0.25)
        kr.reset()
        assert [each.name for each in kr.plugins() if each.error] == [name]
    [warning] = caught
    assert warning.category is kr.PluginWarning
    assert name in str(warning.message) and cause in str(warning.message)
    assert (kr.find_backend_factory("half"), kr.kernels_for_backend("half")) == (None, [])


@pytest.mark.parametrize("names", [("aaa", "bbb", "ccc"), ("zzz", "yyy", "bbb")])
def test_plugins_build_on_each_other_in_any_order(install, names):
    sources = (
        """
        registry.register_backend("second", CpuBackend)
        registry.copy_registered_kernels("first", "second")
        """,
        """
        registry.register_backend("first", CpuBackend)
        registry.copy_registered_kernels("cpu", "first")
        registry.register_kernel("Exp", "first", lambda call, x: x * 0 + 7, override=True)
        """,
        """
        inner = kr.get_kernel("Sqrt", "cpu").kernel_func
        registry.register_kernel("Sqrt", "cpu", lambda *args: -inner(*args), override=True)
        """,
    )
    modules = [install(n, registering(source)) for n, source in zip(names, sources, strict=True)]
    with kr.use_backend("second"), kr.fallback("error"):
        assert (float(kr.sqrt(4.0)), float(kr.exp(0.0)), float(kr.abs(-1.0))) == (-2, 7, 1)
    assert kr.get_kernel("Sqrt", "cpu").plugin == modules[2]


def test_a_plugin_can_look_up_what_it_has_just_copied(install):
    source = """
    registry.register_backend("custom", CpuBackend)
    registry.copy_registered_kernels("cpu", "custom")
    inner = kr.get_kernel("Sqrt", "custom").kernel_func
    registry.register_kernel("Sqrt", "custom", lambda *args: -inner(*args), override=True)
    """
    install("aaa", registering(source))
    with kr.use_backend("custom"), kr.fallback("error"):
        assert float(kr.sqrt(4.0)) == -2


@pytest.mark.filterwarnings("error")
def test_a_decorator_inside_the_hook_counts_once_however_often_plugins_load(install):
    name = install("aaa", registering("kr.kernel('Sqrt', 'mine')(lambda call, x: x)"))
    for _ in range(3):
        assert [each.plugin for each in kr.kernel_candidates("Sqrt", "mine")] == [name]
        kr.reset()


def test_a_plugin_adds_a_command(install):
    source = "@kr.hookimpl\ndef kernelry_commands(app):\n    app.command('hi')(lambda: print('ho'))"
    install("aaa", HEADER + source)
    assert command("hi") == "ho\n"


def test_a_hook_follows_pluggys_marks_and_takes_the_arguments_that_it_names(install):
    for name, marks in {"aaa": "trylast=True", "bbb": "", "ccc": "tryfirst=True"}.items():
        mark = f"@kr.hookimpl(specname='kernelry_roll', {marks})"
        install(name, f"{HEADER}{mark}\ndef answer(seen):\n    seen.append({name!r})")
    kr.call_hook("kernelry_roll", seen=(seen := []), unused=None)
    assert seen == ["ccc", "bbb", "aaa"]


def test_a_hook_that_wants_an_argument_that_is_not_given_is_told_so(install):
    install("aaa", f"{HEADER}@kr.hookimpl\ndef kernelry_roll(absent): ...")
    with pytest.warns(kr.PluginWarning, match="must provide argument 'absent'"):
        kr.call_hook("kernelry_roll")


OWNER = f"""{HEADER}
@kr.hookspec
def kernelry_roll_call(seen, extra): ...
"""


@pytest.mark.parametrize("owner", ["aaa", "zzz"])
@pytest.mark.parametrize(
    ("source", "report"),
    [
        ("@kr.hookimpl\ndef kernelry_rol_call(seen): ...", "did you mean kernelry_roll_call"),
        ("@kr.hookimpl\ndef roll_call(seen): ...", "did you mean kernelry_roll_call"),
        ("@kr.hookimpl\ndef kernelry_roll_call(sen): ...", "takes 'sen'"),
        ("@kr.hookimpl\ndef kernelry_roll_call(sen=None): ...", "takes 'sen'"),
        ("def kernelry_roll_call(seen): ...", "mark it @kr.hookimpl"),
    ],
)
def test_a_slip_in_any_packages_hook_is_reported_at_loading(install, owner, source, report):
    install(owner, OWNER)
    name = install("mmm", registering("registry.register_backend('mine', CpuBackend)") + source)
    with pytest.warns(kr.PluginWarning, match=f"{name}.*{report}"):
        assert kr.find_backend_factory("mine")


@pytest.mark.filterwarnings("error")
def test_a_hook_is_called_by_its_spec_and_is_no_fault_without_its_owner(install):
    install("bbb", f"{HEADER}@kr.hookimpl\ndef kernelry_roll_call(seen):\n    seen.append(1)")
    assert not any(each.error for each in kr.plugins())
    install("aaa", OWNER)
    with pytest.raises(kr.RegistryError, match=r"takes \['seen', 'extra'\], not \['sen'"):
        kr.call_hook("kernelry_roll_call", sen=[], extra=0)
    with pytest.warns(kr.PluginWarning, match="did you mean kernelry_roll_call"):
        kr.call_hook("kernelry_rollcall", seen=[], extra=0)
    kr.call_hook("kernelry_roll_call", seen=(seen := []), extra=0)
    assert seen == [1]


def test_the_listings_say_which_backend_has_which_kernel_and_how(fresh):
    kr.register_backend("bare", lambda: 1 / 0, priority=77)
    assert command("backends").splitlines()[1].split()[:2] == ["bare", "77"]
    table = json.loads(command("kernels", "sqrt", "--json"))
    assert (table["Sqrt"]["cpu"], table["Sqrt"]["bare"]) == ("native", "fallback")


def test_the_listing_counts_a_composite_only_where_its_kernels_could_run(fresh):
    kr.register_backend("bare", lambda: 1 / 0)
    table = json.loads(command("kernels", "--backend", "bare", "--json"))
    # Other tests' modules declare specs too, some without a kernel.
    ours = [each for each in kr.kernel_specs() if each.function.__module__.startswith("kernelry")]
    assert {table[each.name]["bare"] for each in ours} == {"fallback"}


@pytest.mark.filterwarnings("ignore::kernelry.PluginWarning")
def test_doctor_names_a_failed_plugin_a_missing_driver_and_one_that_aborts(install):
    install("aaa", "raise ImportError('no libfoo')")
    source = """
    import os
    def missing():
        raise kr.BackendError("no driver; install libbar")
    registry.register_backend("missing", missing)
    registry.register_backend("fatal", os.abort)
    """
    install("bbb", registering(source))
    for config in kr.backends():
        if config.name not in ("cpu", "missing", "fatal"):
            kr.remove_backend(config.name)
    report = " ".join(command("doctor").split())
    assert "FAILED: ImportError: no libfoo" in report
    assert (
        "missing: DOES NOT START the backend 'missing' did not start: no driver; install" in report
    )
    assert "fatal: DOES NOT START it aborts the process" in report
    assert "cpu: ok" in report and "The default backend is cpu" in report


def test_importing_and_making_a_meta_load_no_plugin_and_nothing_slow():
    code = "import sys, kernelry as kr; kr.Meta((), kr.float32); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not {name for name in modules if name.startswith("kernelry_")}
    assert not modules & {"typer", "rich", "asyncio", "importlib.metadata"}


def test_the_namespace_shows_its_public_names_alone():
    shown = {name for name in dir(kr) if not name.startswith("__")}
    found = {name: getattr(kr, name) for name in shown}
    modules = {name for name, x in found.items() if isinstance(x, types.ModuleType)}
    modules = {name for name in modules if found[name].__package__ == "kernelry"}
    assert (shown, modules) == (set(kr.__all__), {"authoring", "dtypes", "fft", "random"})
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = kr.nothing


@pytest.mark.filterwarnings("ignore::kernelry.PluginWarning")
def test_doctor_has_a_form_for_a_bug_report_without_paths_or_keys(install, monkeypatch):
    install("aaa", "raise ImportError('``` in /home/ann/thesis/libfoo.so')")
    monkeypatch.setenv("KERNELRY_CACHE_DIR", "/home/ann/cache")
    monkeypatch.setenv("KERNELRY_API_KEY", "sesame")
    for name in {config.name for config in kr.backends()} - {"cpu"}:
        kr.remove_backend(name)
    report = command("doctor", "--markdown")
    assert report.startswith("````text\nkernelry ") and report.endswith("\n````\n")
    assert "``` in .../libfoo.so" in report and "KERNELRY_CACHE_DIR=...\n" in report
    assert "cpu: ok" in report and "numpy " in report
    assert "/ann" not in report and "sesame" not in report


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_the_first_call_leaves_the_collector_as_it_was_and_imports_nothing_slow(before):
    state = "(gc.isenabled(), gc.get_freeze_count() > 1000)"
    code = (
        f"import gc, sys, kernelry as kr; {before}; state = {state}; kr.set_backend('cpu'); "
        f"kr.add(1, 2); assert state == {state}; print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"typer", "rich", "logging", "llvmlite", "ml_dtypes", "torch", "onnx"}
    waiting = ("tape", "observers", "evaluator", "renderer", "tile_attention", "winograd", "radix")
    assert not [name for name in modules if name.endswith(waiting)]
