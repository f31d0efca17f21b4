"""`dsl-kernels explain`. An op's options are the fields of its call."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
import typing
from typing import Annotated, Any

import typer

from dsl_kernels.cli import options
from dsl_kernels.cli.output import BadInput, print_json, print_table
from dsl_kernels.cli.selection import Call, read_workloads
from dsl_kernels.policy.arch import ROUTED
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.workload import fields as fields
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.explaining.explain import Explanation, explain_call
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.settings import Environment

PARSING = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def explain(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="OP", hidden=True)] = "",
    arch: Annotated[
        str | None,
        typer.Option(
            "--arch", metavar="ARCH", help="The GPU. Default: this machine's, or else sm_90."
        ),
    ] = None,
    card: Annotated[
        str | None,
        typer.Option("--card", metavar="NAME", help="Use this card's profile. Default: this GPU."),
    ] = None,
    workload: options.Workloads = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
    wants_help: Annotated[
        bool, typer.Option("--help", "-h", help="Show this message, with OP's options, and exit.")
    ] = False,
) -> None:
    """Say how a call would be served, and why.

    Compiles nothing and needs no GPU. OP's own options describe the call, and `explain OP --help`
    lists them.

    \b
      dsl-kernels explain topk --shape 2048,4096 --k 64 --dtype bf16
      dsl-kernels explain --workload job.json
    """
    if wants_help:
        _print_help(context, options.load_ops(modules, [name])[name] if name else None)
        return
    ops = options.load_ops(modules)
    if bool(name) == bool(workload) or name.startswith("-"):
        raise BadInput(f"give either an op ({', '.join(sorted(ops))}) or --workload FILE")
    if name:
        op = options.load_ops(None, [name])[name]
        calls = [Call(op, _read_call(op, context.args), " ".join([name, *context.args]))]
    else:
        calls = read_workloads(workload or (), ops)
    targets = options.targets(None if arch is None else [arch], [call.op for call in calls])
    if arch and len(targets) > 1:
        raise BadInput("explain takes one --arch")
    target = (targets or ROUTED)[0]
    if card:
        _note_a_card_without_a_profile(card, target)
    answers = [_answer(call, target, card) for call in calls]
    if as_json:
        print_json(answers[0] if name else answers)
        return
    for number, answer in enumerate(answers):
        if number:
            print()
        answer["call"] = json.dumps(answer["call"])
        if backward := answer.get("backward"):
            answer["backward"] = str(Explanation(**backward))
        print_table(row for row in answer.items() if row[1])


def _print_help(context: typer.Context, op: Op | None) -> None:
    print(context.get_help())
    if op is None:
        return
    print(f"\nOptions of {op.name}:")
    defaults = {field.name: field.default for field in dataclasses.fields(op.call)} | _implied(op)
    rows = []
    for name, hint in fields.field_types(op.call).items():
        flag = f"{_flag(name)}, {_flag('no_' + name)}" if hint is bool else _flag(name)
        if defaults[name] is not dataclasses.MISSING:
            note = f"[default: {json.dumps(fields.to_json(defaults[name]))}]"
        else:
            note = "[required]" if name in _required(op) else ""
        rows.append((f"  {flag}", fields.wording(hint), note))
    print_table(rows)


def _note_a_card_without_a_profile(card: str, target: str) -> None:
    """A shortened name such as `H100` finds no profile, and would pass for that card's answer."""
    found = profiles.sources(Card(target, card), Environment.read())
    if found and not any(source.is_own for source in found):
        print(
            f"No profile is in use for the card {card!r}, so the default for {target} answers. "
            "Give the name that `nvidia-smi -L` prints, such as 'NVIDIA H100 80GB HBM3'.",
            file=sys.stderr,
        )


def _local_card(op: Op, target: str) -> Card:
    """This machine's card of that target, or else the usual one."""
    return next((card for card in options.visible_cards([op]) if card == target), Card(target))


def _answer(call: Call, arch: str, name: str | None) -> dict[str, Any]:
    target = call.op.target(arch)
    card = Card(target, name) if name else _local_card(call.op, target)
    with call.blamed():
        explanation = explain_call(call.op, call.fields, target, card=card.name, gpu=card.gpu)
    record = {"op": call.op.name, **fields.to_json(call.fields)}
    answer = {"call": record, "arch": target, **dataclasses.asdict(explanation)}
    if explanation.backward is None:
        del answer["backward"]
    return answer


def _read_call(op: Op, words: list[str]) -> Any:
    hints = fields.field_types(op.call)
    usage = f"{op.name} takes {', '.join(map(_flag, hints))}"
    values = _implied(op)
    for name, text in _options(words):
        if not text and hints.get(name.removeprefix("no_")) is bool:
            values[name.removeprefix("no_")] = not name.startswith("no_")
        elif name not in hints:
            raise BadInput(f"unknown option {_flag(name)}; {usage}")
        elif not text:
            raise BadInput(f"{_flag(name)} needs a value")
        else:
            values[name] = _value(hints[name], text)
    if missing := [_flag(name) for name in _required(op) if name not in values]:
        raise BadInput(f"missing {', '.join(missing)}; {usage}")
    try:
        return fields.from_json(op.call, values)
    except fields.FieldError as error:
        raise BadInput(str(error)) from None


def _options(words: list[str]) -> list[tuple[str, str]]:
    """Each option's field name, and the words up to the next option."""
    found: list[tuple[str, str]] = []
    for word in words:
        if match := re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", word):
            found.append((match[1].replace("-", "_"), match[2] or ""))
        elif found:
            found[-1] = found[-1][0], f"{found[-1][1]} {word}".strip()
        else:
            raise BadInput(f"{word!r} follows no option; write fields as --FIELD VALUE")
    return found


def _value(hint: Any, text: str) -> Any:
    """The JSON value that `text` stands for. Whether it fits is checked as in a workload file."""
    kinds = [typing.get_origin(choice) or choice for choice in fields.choices(hint)]
    if bool in kinds and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if tuple in kinds and re.fullmatch(r"[(\[]?[-\d\sx,]*[)\]]?", text):
        text = f"[{','.join(re.findall(r'[-0-9]+', text))}]"  # 8x64, 8,64 and (8, 64) alike
    elif str in kinds:
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text


def _implied(op: Op) -> dict[str, Any]:
    return {"dtype": "float32"} if "dtype" in _required(op) else {}


def _required(op: Op) -> list[str]:
    return fields.required_fields(op.call)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
