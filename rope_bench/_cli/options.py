"""The options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from rope_bench._bindings.spec import BUILT_IN
from rope_bench._devices import KINDS_IN_WORDS


def _option(panel: str, usage: str, help: str) -> Any:
    """`usage` is its flags, and then a word for its value if it takes one."""
    *flags, last = usage.split()
    if last.startswith("-"):
        return typer.Option(*flags, last, help=help, rich_help_panel=panel, show_default=False)
    return typer.Option(*flags, metavar=last, help=help, rich_help_panel=panel)


_what, _how, _output = (partial(_option, panel) for panel in ("What to run", "How to run it", "Output"))
_Text = str | None
_Texts = list[str] | None
_File = Path | None
_BACKEND = (
    "A name from `backends`, MODULE:NAME, or FILE:NAME for a .py, .c, .cpp, .cu or .so file. NAME is a "
    "function, or a module's class or instance. "
    f"Repeatable. Default: those of {', '.join(BUILT_IN)} that run here; "
    "for perf --model, the installed libraries too."
)
_DECLARE = "The options of rope_bench.kernel for each -b, as in 'order=flat inplace=true'."
MODEL = "A config.json, params.json or GGUF file, a model's folder or a Hugging Face id."
_DEVICE = f"{KINDS_IN_WORDS}; for OpenCL also a number or part of a name."
_NO_ISOLATE = "Run kernels in this process, for a debugger or to see their prints."
_CACHE = "model: the caches are as in a layer of a model. cold: all data starts in memory."
_PERF = "Then time the kernels that passed, as perf would with the same --model and --set."
_WORKLOAD = "Time this instead: a suite, or a case as in 'batch=1 seq=2048'. Implies --perf. Repeatable."
_JSON = "The verdict, findings and times, for a program. - is the standard output."

Backends = Annotated[_Texts, _what("--backend -b [LABEL=]BACKEND", _BACKEND)]
Declare = Annotated[_Texts, _what("--declare OPTIONS", _DECLARE)]
Suites = Annotated[_Texts, _what("--suite -s SUITE", "A name from `suites`, or a TOML file. Repeatable.")]
Models = Annotated[_Texts, _what("--model MODEL", MODEL)]
Settings = Annotated[_Texts, _what("--set AXIS=V1,V2", "Replace an axis's values in every grid. Repeatable.")]
Cases = Annotated[
    _Texts, _what("--case CASE", "One case, as a finding prints it, or by its id in the suite.")
]
Shard = Annotated[_Text, _what("--shard I/N", "Run part I of N, from 1.")]
Perf = Annotated[bool, _what("--perf", _PERF)]
Workloads = Annotated[_Texts, _what("--workload SUITE|CASE", _WORKLOAD)]

Arithmetic = Annotated[_Text, _how("--arithmetic wide|native", "Override the declared contract.")]
Angles = Annotated[_Text, _how("--angles exact|float32|fast", "Override the declared contract.")]
Device = Annotated[_Text, _how("--device DEVICE", _DEVICE)]
Timeout = Annotated[float, _how("--timeout SECONDS", "The limit for one case.")]
MaxFailures = Annotated[int | None, _how("--max-failures N", "Stop a backend after N failures.")]
NoIsolate = Annotated[bool, _how("--no-isolate", _NO_ISOLATE)]
Trace = Annotated[bool, _how("--verbose -v", "Show each probe of a diagnosis, and its answer.")]
Jobs = Annotated[int | None, _how("--jobs -j N", "Worker processes. Default: one a core, up to 8.")]
KnownFailures = Annotated[_File, _how("--known-failures FILE", "Failures to report as xfail, in TOML.")]
Cache = Annotated[str, _how("--cache model|cold", _CACHE)]
Seconds = Annotated[float, _how("--seconds SECONDS", "The longest sampling of one workload on one backend.")]

Details = Annotated[bool, _output("--details", "Print all the tables, and not just the answer.")]
Json = Annotated[_File, _output("--json FILE", _JSON)]
Out = Annotated[_File, _output("--out FILE.jsonl", "The results file. Default: a new one in results/.")]
Resume = Annotated[bool, _output("--resume", "Finish the interrupted run that --out holds.")]
Csv = Annotated[_File, _output("--csv FILE", "Every row, one value a cell.")]
Html = Annotated[_File, _output("--html FILE", "A report in one offline file.")]
Markdown = Annotated[_File, _output("--markdown FILE", "A summary for a CI job.")]
Junit = Annotated[_File, _output("--junit FILE", "JUnit XML for a CI test view.")]
