import json
import shlex
import sys
from pathlib import Path

import pytest
import torch

import verify
from tests.kernelbench import cases
from verify.cli import main
from verify.device import open_device
from verify.errors import UsageError
from verify.fuzz.entry.series import SeriesPieces
from verify.fuzz.entry.units import do_series_tasks
from verify.kernelbench import scaling
from verify.kernelbench.contracts import rough_trial
from verify.kernelbench.plan import plan
from verify.kernelbench.task import TaskFile
from verify.project.loading import import_file
from verify.results.run import load_run
from verify.run import Context, Crash, LeftOut

# A word that the findings, omissions or notes must have.
SAID = {
    "leaky_right": "the task's own sizes were too large to run whole: batch_size=16384, features=262144",
    "softmax_wrong_in_long_rows": "features=32768",
    "layer_norm_with_other_names": "gamma is the task's ln.weight",
    "layer_norm_has_no_weights": "nothing that stands for the task's ln.weight, ln.bias",
    "linear_stores_its_weight_transposed": "w is the task's transposed gemm.weight",
    "row_sum_with_its_width_written_in": "only with features=3000",
    "row_sum_only_at_full_size": "refuses every smaller size",
    "halve_without_a_mask": "out-of-bounds",
    "dense_in_a_custom_op": "matmul was left to torch",
    "dense_last_step": "code='fallback', message='matmul was left to torch'",
    "statistics_not_kept": "code='state', message='only one module has bn.running_mean",
    "gelu_in_half": "changes the default dtype",
    "gelu_patched": "changes torch.nn.functional.gelu",
    **dict.fromkeys(
        (
            "dense_copies",
            "dense_copies_first",
            "dense_turns_back",
            "dense_adds_zero",
            "turn_in_torch",
            "gather_in_torch",
        ),
        "code='torch-did-it'",
    ),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


def units(paths, tasks="tasks", **options):
    return plan(device="cpu", seed=0, paths=paths, tasks=tasks, **options)


def checked(unit):
    """The unit's result, from this process, and the answers that a journal would hold."""
    pieces, saved = SeriesPieces(None), []
    while piece := pieces.take(64, 1):
        saved += (answers := json.loads(json.dumps(do_series_tasks(Context(), piece, **unit.arguments))))
        pieces.put(piece, answers)
    return pieces.results()[0], saved


def status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*arguments, "--device", "cpu", "--jobs", "1"])
    return stop.value.code


@pytest.mark.parametrize("name", cases.SOLUTIONS)
def test_a_solution_gets_its_verdict(name, monkeypatch):
    monkeypatch.setattr(scaling, "USUAL", 2**14)  # smaller than in use, to be quick
    monkeypatch.setattr(scaling, "LONG", 2**18)
    cases.write(".")
    [unit] = units([f"solutions/{name}.py"], examples=3)
    result, saved = checked(unit)
    assert result.verdict == cases.SOLUTIONS[name][0], result
    assert SAID.get(name, "sizes that ran") in repr(result).replace("\\'", "'")

    resumed = SeriesPieces(None)
    resumed.put([], saved)
    assert (resumed.take(64, 1), resumed.results()) == ([], [result])


def test_a_trial_does_not_agree_by_what_was_left_in_memory():
    top = "import torch\nfrom torch import nn\n"
    model = "class Model{}(nn.Module):\n    def forward(self, x):\n        return x.{}(2**24)\n"
    inputs = "def get_inputs():\n    return [torch.rand(4)]\ndef get_init_inputs():\n    return []\n"
    Path("task.py").write_text(top + model.format("", "new_zeros") + inputs)
    Path("idle.py").write_text(top + model.format("New", "new_empty"))  # so much comes from the system, as zeros
    with (device := open_device("cpu")).activate():
        assert rough_trial(Path("idle.py"), TaskFile(Path("task.py")), {}, device) is scaling.Trial.DIFFERS


def test_a_change_that_cannot_be_undone_leaves_the_solution_unchecked():
    cases.write(".", ["gelu"], [])
    top = "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('gelu', lambda x, **_: x * 2, 'CPU')"
    Path("solutions/gelu.py").write_text(cases.around("x: return run(x)", "v * 2", top=top))
    status("fuzz", "solutions", "--kernelbench", "tasks", "--examples", "1", "--json", "run.json")
    [result] = load_run(Path("run.json")).kernels
    assert (result.verdict, result.omissions[0].code) == ("unchecked", "other-code")


def test_a_solution_cannot_edit_a_module_that_its_task_imports():
    cases.write(".", [], [])
    Path("tasks/factors.py").write_text("FACTORS = {'x': 3}\n")
    Path("tasks/scale.py").write_text(
        cases.task("import factors", "torch.rand(9)", "x: return x * factors.FACTORS['x']")
    )
    top = "import factors\nfactors.FACTORS['x'] = 2"
    Path("solutions/scale.py").write_text(cases.around("x: return run(x)", "v * 2", top=top))
    [unit] = units(["solutions/scale.py"], examples=1)
    assert [each.kind for each in checked(unit)[0].findings] == ["inaccurate"]


@pytest.mark.parametrize("step", ["kernelbench.contracts.choose_sizes", "fuzz.checks.fallback._is_copy"])
def test_an_error_in_the_harness_blocks(monkeypatch, step):
    monkeypatch.setattr(f"verify.{step}", None)
    cases.write(".")
    result, _ = checked(*units(["solutions/copy_right.py"], examples=1))
    assert (result.verdict, result.omissions[0].code) == ("unchecked", "harness-error")


def test_outside_kernelbench_a_kernel_that_copies_passes_and_says_so():
    Path("copying.py").write_text(cases.around("x: return run(x.tanh())"))
    options = {"like": verify.Call(torch.randn(99)), "examples": 2, "gradients": False, "device": "cpu", "out": None}
    result = verify.check(import_file("copying.py").ModelNew(), torch.tanh, **options)
    assert result.passed and any(each.code == "fallback" and "only copy" in each.message for each in result.omissions)


def test_a_folder_gives_one_table_whatever_its_solutions_do(capsys):
    cases.write(".", ["tanh"], [])
    sources = {
        "a_crashes": cases.pointwise("x", before="__import__('os').abort()"),
        "b_hangs": "while True: pass\nModelNew = None",
        "c_spoils_torch": "import torch, triton\ntorch.Tensor.tanh = torch.Tensor.clone\nModelNew = 1 / 0",
        "d_copies": cases.pointwise("x"),
        "helper": "raise SystemExit",
    }
    for name, source in sources.items():
        Path("solutions", f"{name}.py").write_text(source)
    options = ["--examples", "1", "--timeout", "8s", "--json", "run.json"]
    assert status("fuzz", "solutions", "--kernelbench", "tasks/tanh.py", *options) == 1
    run = load_run(Path("run.json"))
    assert [each.findings[0].kind for each in run.kernels] == ["crash", "crash", "exception", "inaccurate"]
    assert not run.unfinished and "helper.py" in capsys.readouterr().out
    assert status(*shlex.split(run.kernels[-1].findings[0].replay)[1:]) == 1


def test_a_path_says_which_task_a_solution_solves():
    due = {
        "level_2_problem_3_sample_0_kernel": "tasks/level2/3_Gemm.py",
        "3_Gemm_ReLU-v2": "tasks/level1/3_Gemm_ReLU_.py",
        "3_Gemm/first": "tasks/level2/3_Gemm.py",
        "13_Gemm": None,
    }
    for file in [*filter(None, due.values()), *(f"solutions/{name}.py" for name in due)]:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("get_init_inputs" if file.startswith("tasks") else "ModelNew")
    planned = [unit for unit in units(["solutions"]) if not isinstance(unit, LeftOut)]
    tasks = {unit.name: unit.arguments.get("where", {}).get("task") for unit in planned}
    assert tasks == {f"solutions/{name}.py": task for name, task in due.items()}


@pytest.mark.parametrize(
    ("solution", "task", "message"),
    [
        ("tasks/tanh.py", "tasks/tanh.py", "no KernelBench solution"),
        ("solutions", "solutions/leaky_right.py", "it has no Model and no get_inputs"),
        ("solutions", "solutions", "holds no KernelBench task"),
        ("solutions", "absent.py", "cannot read the task"),
        ("absent.py", "tasks", "cannot read absent.py"),
        ("solutions", "broken.py", "broken.py raises RuntimeError by itself"),
    ],
)
def test_wrong_usage(solution, task, message):
    cases.write(".")
    Path("broken.py").write_text(cases.task("", "torch.rand(3, 4)", "x: return x @ x"))
    with pytest.raises(UsageError, match=message):
        units([solution], task)


def test_a_failure_that_an_earlier_release_saved_replays_until_it_is_mended():
    case = str(Path(__file__).with_name("saved_by_0.1.0.npz"))
    Path("task.py").write_text(cases.task("", "torch.rand(4, 8)", "x: return torch.where(x < 0, x * 0.125, x)"))
    Path("solution.py").write_text(cases.pointwise("x"))
    Path("mended.py").write_text(cases.pointwise("tl.where(x < 0, x * 0.125, x)"))
    assert status("replay", case) == 1
    assert status("replay", case, "--function", "mended.py:ModelNew") == 0


def test_a_trial_that_takes_its_worker_down_is_left_out_once():
    pieces = SeriesPieces(None)
    crash = Crash("crash", "it died", "a first run", {"heading": {"name": "x"}, "blamed": True, "trial": {"n": 8}})
    for lost in ([], [{"n": 8}]):
        piece = pieces.take(64, 1)
        assert piece == [{"lost": lost}]
        pieces.put(piece, pieces.answers_for(piece, crash))
    assert not pieces.take(64, 1) and [each.kind for each in pieces.results()[0].findings] == ["crash"]
