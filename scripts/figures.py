#!/usr/bin/env python3
"""Writes the benchmark tables of the README and the manual from docs/results.json.

Each file that is named holds a new run, as the benchmarks print it. Its figures first take the
place of those with the same op, name and field. A table goes between `<!-- table: NAME -->` and
`<!-- end -->`.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs" / "results.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
FORMAT_VERSION = 1

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]
"""By heading, what gives a row's cell. A cell that lacks its figure is empty."""

_BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def text(key: str) -> Callable[[Row], str]:
    return lambda row: row[key]


def number(key: str, digits: int = 1) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:,.{digits}f}"


def speed_up(ours: str, stock: str, digits: int = 1) -> Callable[[Row], str]:
    return lambda row: f"{row[stock] / row[ours]:.{digits}f}x"


def job_time(side: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        memory = f" ({row[f'{side}_gib']:.1f} GiB)" if f"{side}_gib" in row else ""
        return f"{row[f'{side}_ms']:.{1 if row['stock_ms'] > 20 else 2}f}{memory}"

    return cell


def quack(row: Row) -> str:
    peer = row["peers"]["QuACK"]
    return f"{peer['us']:.1f}{'' if peer['exact'] else ' (inexact)'}"


class Table(NamedTuple):
    ops: tuple[str, ...]
    columns: Columns
    names: str = ".*"
    """A pattern for the names of its rows."""

    def rows(self, results: list[Row]) -> list[Row]:
        named = [row for row in results if re.fullmatch(self.names, row["name"])]
        return [row for op in self.ops for row in named if row["op"] == op]

    def mean(self, results: list[Row]) -> float:
        return geometric_mean(row["stock_us"] / row["ours_us"] for row in self.rows(results))


def op_table(
    *ops: str, others: Columns | None = None, shows_op: bool = False, **fields: Any
) -> Table:
    columns = {
        **({"Op": text("op")} if shows_op else {}),
        "Case": text("name"),
        "Shape": text("shape"),
        "dtype": text("dtype"),
        "Ours": number("ours_us"),
        "Stock": number("stock_us"),
        **(others or {"Floor": number("floor_us")}),
        "Speed-up": speed_up("ours_us", "stock_us"),
    }
    return Table(ops, columns, **fields)


JOB = {
    "Job": text("title"),
    "Stock": job_time("stock"),
    "With `enable()`": job_time("enabled"),
    "With `fuse` too": job_time("fused"),
    "By hand, QuACK's loss": job_time("by_hand_quack"),
    "By hand, Liger's loss": job_time("by_hand_liger"),
    "Speed-up with `enable()`": speed_up("enabled_ms", "stock_ms", 2),
    "Speed-up with `fuse` too": speed_up("fused_ms", "stock_ms", 2),
}
GENERATION = {
    "Model": lambda row: row["name"].split(",")[0],
    "Batch": lambda row: row["name"].split(",")[1],
    "Prompt": lambda row: f"{int(row['name'].split(',')[2]):,}",
    "Stock": number("stock_ms"),
    "Static cache, compiled": number("compiled_ms", 2),
    "With `fuse`": number("fused_ms", 2),
    "Speed-up": speed_up("fused_ms", "stock_ms"),
}
TRAINING = {
    "Ours, deterministic": number("deterministic_us"),
    "FlexAttention": number("flex_us"),
    "FlashAttention-4": number("flash_us"),
}
HOST = {"Stock": "stock", "Routing on": "on", "Routing off again": "off", "Python hook": "python"}
BIASES = "padded-.*|full-bias|t5-layout|swin.*"
ORDERING = "sort", "cumsum", "index_add", "embedding_backward"
EAGER_GROUPS = "masked", "changing", "sampling", "host-bound"
HEADLINES = {
    "packed_qwen3": "Fine-tuning 4 layers of Qwen3-1.7B on 8,192 packed tokens",
    "windowed_gemma3": "Fine-tuning 6 layers of Gemma 3 4B on 8,192 tokens",
    "Qwen3-1.7B,1,512": "Generating a token with Qwen3-1.7B",
    "Llama-3-8B,1,512": "Generating a token with Llama-3-8B",
    "padded_bert": "Encoding 64 padded texts with 4 layers of BERT-large",
}


def as_in_benchmarks(of_job: str, of_generation: str) -> Callable[[Row], str]:
    job, generation = JOB[of_job], GENERATION[of_generation]
    return lambda row: generation(row) if row["op"] == "generation" else job(row)


HEADLINE = {
    "Job": lambda row: HEADLINES[row["name"]],
    "Stock": as_in_benchmarks("Stock", "Stock"),
    "With us": as_in_benchmarks("With `fuse` too", "With `fuse`"),
    "Speed-up": as_in_benchmarks("Speed-up with `fuse` too", "Speed-up"),
}

TABLES = {
    "headline": Table(
        ("fine-tuning", "generation", "masked"), HEADLINE, names="|".join(map(re.escape, HEADLINES))
    ),
    "generation": Table(("generation",), GENERATION),
    "fine-tuning": Table(("fine-tuning",), JOB),
    "hybrids-and-mixtures": Table(("hybrid", "mixtures"), JOB),
    "compiled": Table(("compiled",), JOB),
    "eager": Table(EAGER_GROUPS, JOB),
    "topk": op_table("topk", others={"Floor": number("floor_us"), "QuACK": quack}),
    "attention": op_table("attention", names=f"(?!{BIASES}).*"),
    "biases": op_table("attention", names=BIASES),
    "layers": op_table("multi_head_attention"),
    "training": op_table("attention_training", others=TRAINING),
    "masked-training": op_table("attention_training", names="(?!causal$).*"),
    "flex": op_table("flex_attention"),
    "flex-training": op_table("flex_attention_training", others=TRAINING),
    "rows": op_table(
        "rows", others={"Compiled": number("compiled_us"), "QuACK": number("quack_us")}
    ),
    "fused": op_table("gated_activation", "rotary_embedding", names="(silu|halves|float32).*"),
    "decoding": op_table("thin_linear", "step_attention", shows_op=True),
    "ordering": op_table(*ORDERING, shows_op=True),
    "usual-ordering": op_table(*ORDERING, names="(?!two-columns|all-the-same).*"),
    "statistics": op_table("kthvalue", "median", shows_op=True),
    "products": op_table("mm"),
    "minmax": op_table("minimum_backward"),
    "copies": op_table("copy_into"),
    "own-op": op_table("erf"),
    "host-calls": Table(
        ("host_calls",), {"Call": text("name")} | {h: number(f"{k}_us") for h, k in HOST.items()}
    ),
}
SUMMARY = {
    "topk": "`torch.topk`",
    "attention": "Attention with a boolean mask",
    "masked-training": "The same with its backward, or with a learned bias",
    "flex": "`flex_attention`, against PyTorch's compiled",
    "rows": "Cross-entropy, softmaxes and norms",
    "usual-ordering": "Sort, `cumsum` and scatter, without stock's two worst cases",
    "products": "Matrix products with a vocabulary that is not a multiple of 8",
    "minmax": "The backward of `minimum` and `maximum`",
    "copies": "Strided copies",
}


def markdown(rows: list[Row], columns: Columns) -> Iterator[str]:
    """A column that is empty is left out, and one of numbers is aligned to the right."""
    if not rows:
        return

    def cell(column: Callable[[Row], str], row: Row) -> str:
        try:
            return column(row)
        except KeyError:
            return ""

    cells = {heading: [cell(column, row) for row in rows] for heading, column in columns.items()}
    cells = {heading: each for heading, each in cells.items() if any(each)}
    is_number = re.compile(r"([\d,.]+x?( \(.*\))?)?").fullmatch
    rules = ["---:" if all(map(is_number, each)) else "---" for each in cells.values()]
    for line in cells, rules, *zip(*cells.values(), strict=True):
        yield f"| {' | '.join(line)} |\n"


def render(name: str, results: list[Row]) -> str:
    if name == "ops":
        rows = [{"title": title, "table": TABLES[each]} for each, title in SUMMARY.items()]
        columns = {
            "Op": text("title"),
            "Cases": lambda row: str(len(row["table"].rows(results))),
            "Speed-up": lambda row: f"{row['table'].mean(results):.1f}x",
        }
        return "".join(markdown(rows, columns))
    table = TABLES[name]
    return "".join(markdown(table.rows(results), table.columns))


def filled(page: Path, results: list[Row]) -> str:
    return _BLOCK.sub(lambda m: f"{m[1]}{render(m[2], results)}{m[3]}", page.read_text())


def merged(report: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    for fact in "device", "torch":
        if run.get(fact, report[fact]) != report[fact]:
            raise ValueError(f"its {fact} is {run[fact]}, and that of the others is {report[fact]}")
    for row in run["results"]:
        if not row.get("correct", True) or row.get("route") == "stock":
            raise ValueError(f"{row['op']} {row['name']} was wrong, or was served by stock")
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for row in *report["results"], *run["results"]:  # A run may leave out a peer's column.
        rows.setdefault((row["op"], row["name"]), {}).update(row)
    return report | {"results": list(rows.values())}


def save(report: dict[str, Any]) -> None:
    """With a row on each line, so that a diff shows what was measured again."""
    head = json.dumps(report | {"results": []}).removesuffix("]}")
    rows = ",\n".join(map(json.dumps, report["results"]))
    RESULTS.write_text(f"{head}\n{rows}\n]}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    report = json.loads(RESULTS.read_text())
    assert report["version"] == FORMAT_VERSION
    for path in parser.parse_args().runs:
        try:
            report = merged(report, json.loads(path.read_text()))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"cannot use {path}: {error}")
    pages = {page: filled(page, report["results"]) for page in PAGES}
    save(report)
    for page, content in pages.items():
        page.write_text(content)


if __name__ == "__main__":
    main()
