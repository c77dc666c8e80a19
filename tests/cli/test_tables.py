"""Tables as people save them: each gives the clean file's result, or a message with the cause."""

import csv
import gzip
import shlex
import sys
import tracemalloc
from itertools import cycle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from karhunen import PCA
from karhunen.cli import main

X = np.random.default_rng(0).normal(size=(30, 3)).round(3)
NUMBERS = [",".join(map(str, row)) for row in X]
CLEAN = ["name,a,b,c", *(f"s{i},{row}" for i, row in enumerate(NUMBERS))]
EUROPEAN = [line.replace(",", ";").replace(".", ",") for line in CLEAN]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_embed(lines, options="", name="in.csv"):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")
    return main(["embed", name, "--method", "pca", "-o", "out.csv", *shlex.split(options)])


def read_output(name="out.csv"):
    with Path(name).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def replace_cell(text):
    return [*CLEAN[:8], f"s7,{X[7, 0]},{text},{X[7, 2]}", *CLEAN[9:]]


def prepend_column(name, cells):
    return [f"{cell},{line}" for cell, line in zip([name, *cells], CLEAN, strict=True)]


READABLE = {
    "clean": (CLEAN, ""),
    "tabs": ([line.replace(",", "\t") for line in CLEAN], ""),
    "semicolons": ([line.replace(",", ";") for line in CLEAN], ""),
    "windows": (["\ufeff" + CLEAN[0] + "\r", *(line + "\r" for line in CLEAN[1:])], ""),
    "title": (["Results", "", "of the survey", *CLEAN], ""),
    "padded title": (["Report,,,", ",,,", "Made by:,Ann,,", *CLEAN], ""),
    "padded title, skipped": (["Report,of,the,year", *CLEAN], "--skip-rows 1"),
    "long title": (["# A comment; with, signs"] * 40 + CLEAN, ""),
    "title above numbers": (["Results", *NUMBERS], "--skip-rows 1"),
    "excel's sep line": (["sep=;", *(line.replace(",", ";") for line in CLEAN)], ""),
    "mixed line ends": (["".join(map(str.__add__, CLEAN, cycle(["\r\n", "\r", "\n"])))], ""),
    "lines of spaces": (["  ", *CLEAN[:5], "   ", "\t", *CLEAN[5:], " "], ""),
    "quotes": (['"' + line.replace(",", '","') + '"' for line in CLEAN], ""),
    "bars in a text": (prepend_column("tags", ["a|b|c|d|e|f;g"] * 30), ""),
    "space": ([line.replace(",", " ") for line in CLEAN], "--separator ' '"),
    "a typed tab": ([line.replace(",", "\t") for line in CLEAN], r"--separator '\t'"),
    "a separator ends each row": ([CLEAN[0], *(line + "," for line in CLEAN[1:])], ""),
    "a note far to the right": ([f"{x},,,,,,{'see' * (x is CLEAN[4])}" for x in CLEAN], ""),
    "repeated names": (["name,a,a,a_1", *CLEAN[1:]], ""),
    "a code that starts missing": (
        prepend_column("zip", ["NA", *(f"{i:02d}" for i in range(29))]),
        "",
    ),
    "blank rows": ([*CLEAN[:5], "", ",,,", *CLEAN[5:], ",,,"], ""),
    "blank column": ([line + "," for line in CLEAN], ""),
    "spaces": ([line.replace(",", ", ") for line in CLEAN], ""),
    "no header": (NUMBERS, ""),
    "decimal comma": (EUROPEAN, "--decimal-comma"),
    "decimal comma, numbers only": (
        [line.partition(";")[2] for line in EUROPEAN],
        "--decimal-comma",
    ),
    "decimal comma, tabs": ([line.replace(";", "\t") for line in EUROPEAN], "--decimal-comma"),
    "years": (["2019,2020,2021", *NUMBERS], "--header"),
    "pandas wavelengths": (
        [",400.5,410.5,420.5", *(f"{i},{row}" for i, row in enumerate(NUMBERS))],
        "",
    ),
    "two index levels": (
        [",,a,b,c", *(f"{i // 2},{i % 2},{row}" for i, row in enumerate(NUMBERS))],
        "",
    ),
    "a feature named column": (["column,b,c", *NUMBERS], ""),
    "pandas": (prepend_column("", range(30)), ""),
    "pandas array": ([",0,1,2", *(f"{i},{row}" for i, row in enumerate(NUMBERS))], ""),
    "pandas array, no index": (["0,1,2", *NUMBERS], ""),
    "write.csv": (prepend_column('""', (f'"{i + 1}"' for i in range(30))), ""),
    "write.table": (['"a","b","c"', *(f'"{i + 1}",{row}' for i, row in enumerate(NUMBERS))], ""),
    "ids": (prepend_column("patient_id", range(1000, 1030)), ""),
    "postal codes": (prepend_column("zip", (f"{400 * i:05d}" for i in range(30))), ""),
    "dates": (prepend_column("day", (f"{i + 1}.1.2020" for i in range(30))), ""),
    "ids that outgrow their zeros": (
        prepend_column("no", (f"{40 * i:03d}" for i in range(30))),
        "",
    ),
    "versions": (prepend_column("release", (f"1.{i}.2" for i in range(30))), ""),
    "lists of numbers": (prepend_column("genes", (f"{i};{i + 1};7;8;9" for i in range(30))), ""),
    "a separator ends the header": ([CLEAN[0] + ",", *CLEAN[1:]], ""),
    "a title padded past the table": (["Report,,,,,,,", *CLEAN], ""),
    "a title with a stray quote": (['"The" survey', *CLEAN], ""),
    "a title longer than the sample": (["# note"] * 150 + CLEAN, "--skip-rows 150"),
    "more settings than rows": (["Gain,3"] * 40 + CLEAN, ""),
    "one name is a number": (["a,b,2020", *NUMBERS], ""),
    "a row counter named X": (prepend_column("X", range(1, 31)), ""),
    "a row counter named plot": (prepend_column("plot", range(101, 131)), ""),
    "a row counter and no header": ([f"{i},{x}" for i, x in enumerate(NUMBERS)], "--no-header"),
    "wavelengths": (["sample,450,550,680", *CLEAN[1:]], "--header"),
    "write.table defaults": (
        ['"a" "b" "c" "note"']
        + [f'"{2 * i + 1}" {x.replace(",", " ")} "x, y"' for i, x in enumerate(NUMBERS)],
        "",
    ),
    "aligned columns": (["".join(map("{:>9}".format, x.split(","))) for x in CLEAN], ""),
    "left-aligned columns": (["".join(map("{:9}".format, x.split(","))) for x in CLEAN], ""),
    "to_string": (pd.DataFrame(X, columns=list("abc")).to_string().splitlines(), ""),
    "PLINK .raw": (
        ["FID IID PAT MAT SEX PHENOTYPE a b c"]
        + [f"{i // 3} {7 * i} 0 0 {i % 2} -9 {x.replace(',', ' ')}" for i, x in enumerate(NUMBERS)],
        "",
        "in.raw",
    ),
    "PLINK 1.9 .eigenvec": (
        [f"{i // 3} {7 * i} {x.replace(',', ' ')}" for i, x in enumerate(NUMBERS)],
        "",
        "in.eigenvec",
    ),
    "PLINK 2 .eigenvec": (
        ["#IID\ta\tb\tc", *(f"{7 * i},{x}".replace(",", "\t") for i, x in enumerate(NUMBERS))],
        "",
        "in.eigenvec",
    ),
    "ignored": (prepend_column("year", range(30)), "--ignore year"),
    "chosen": (prepend_column("year", range(30)), "--columns a b c"),
}


@pytest.mark.parametrize("kind", READABLE)
def test_the_result_is_the_clean_files(kind):
    assert run_embed(*READABLE[kind]) == 0
    actual = np.array([read_output()[f"component{j}"] for j in (1, 2)], float).T
    np.testing.assert_allclose(actual, PCA(2).fit_transform(X), atol=1e-12)


INVALID = {
    "Column 'b' holds 'oops' in data row 8": replace_cell("oops"),
    "Column 'b' holds '1,5' in data row 8": replace_cell('"1,5"'),
    "Column 'b' holds 'inf'": replace_cell("inf"),
    "Column 'b' holds '1_5'": replace_cell("1_5"),
    "Column 'b' has no value in data row 8": replace_cell("NA"),
    "line 9 has 5 field(s)": replace_cell("1,5"),
    "line 32 has 5 field(s)": [*CLEAN, "x,1,5,2,3"],
    "line 33 has 2 field(s)": [CLEAN[0], '"two', f'lines",{NUMBERS[0]}', *CLEAN[2:], "x,1"],
    "line 9 has a quotation mark out of place": replace_cell('"1'),
    "line 2 has a quotation mark out of place": prepend_column("note", ['"x'] * 30),
    "plain ASCII digits, like -1234.5": replace_cell("−1.5"),
    "Column 'b' holds '1\\x00'": replace_cell("1\0"),
    "It starts with 'Source: our survey'": [*CLEAN, "Source: our survey"],
    "line 1 (s0, n.d., 1.5, 2.5) could be": ["s0,n.d.,1.5,2.5", *CLEAN[2:]],
    "the file has no rows of data": [" "],
    "Column 'cost' holds '$0'": prepend_column("cost", (f"${i}" for i in range(30))),
    "--decimal-comma": EUROPEAN,
    "'column1' holds '0,126'": [line.partition(";")[2] for line in EUROPEAN[1:]],
    "no column of numbers among a:b:c": ["a:b:c", "1.5:2:3", "4:5.5:6"],
    "split wrongly, pass --separator": [line.replace(",", ":") for line in CLEAN],
    "line 1 (sample, 450, 550, 680) could be": ["sample,450,550,680", *CLEAN[1:]],
    "line 1 (sample, 0.1, 0.2, 0.5) could be": ["sample,0.1,0.2,0.5", *CLEAN[1:]],
    "line 1 (mz, 450.5, 91.2, 680.1) could be": ["mz,450.5,91.2,680.1", *CLEAN[1:]],
    "line 1 (2019, 2020, 2021) could be": ["2019,2020,2021", "1.5,2.5,3.5", *NUMBERS],
    "line 1 (gene, 17, 12, 31) could be": ["gene,17,12,31", "a,1,2,3", "b,40,41,45"],
    "line 1 (0.5, 0.1, 0.2) could be": ["0.5,0.1,0.2", *["0.75,0.75,0.75", "0.05,0.05,0.05"] * 5],
    "line 1 has 3 field(s)": [f"s0,{X[0, 0]},{X[0, 1]}", *CLEAN[2:]],
    "Pass --ignore plot or --keep plot": prepend_column("plot", (i * i + 3 for i in range(30))),
    "Pass --ignore X or --keep X": prepend_column("X", (7 * i % 31 for i in range(30))),
    "Pass --ignore 'run no' or": [f"{x},{i or 'run no'}" for i, x in enumerate(CLEAN)],
    "If they are a title, pass --skip-rows 1": ["Results,,", *NUMBERS],
    "--skip-rows if the header comes later": ["Report,of,the,year", *CLEAN],
    "line 1 (x, 2019, 2020, 2021) could be": ["x,2019,2020,2021", *CLEAN[1:]],
    "line 1 (1.5, n.d., 3.5) could be": ["1.5,n.d.,3.5", *NUMBERS],
    "the lines above it do not": [*CLEAN[:4], "id,x,y,z,w", *(f"{line},1" for line in CLEAN[4:])],
    "one field more than the header": ["a,b", "1,5,7", "2,25,3", "4,75,9"],
    "name of the column 'component1'": prepend_column("component1", "x" * 30),
    "totals of the others": [*CLEAN, "Total," + ",".join(f"{x:.3f}" for x in X.sum(0))],
    "no rows of data": CLEAN[:1],
    "no column of numbers": ["name,kind", "a,x", "b,y"],
}


@pytest.mark.parametrize("message", INVALID)
def test_a_fault_is_named_in_one_line(capsys, message):
    assert run_embed(INVALID[message]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.parametrize(
    "cell",
    ["1,234.5", "1.234,5", "1\xa0234", "1'234", "1,23,456", "(1.5)", "1.5-", "−1e−3", "5 €", "<.5"],
)
def test_a_column_of_formatted_numbers_is_not_taken_as_text(capsys, cell):
    assert run_embed(prepend_column("cost", [f'"{cell}"'] * 30)) == 1
    assert "Column 'cost' holds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "count", "message"),
    [("1.5,", 2_000_000, "2,000,000 columns"), ("x", 64_000_000, "64,000,000 characters")],
)
def test_a_line_past_a_limit_is_refused_before_it_is_parsed(
    monkeypatch, capsys, cell, count, message
):
    monkeypatch.delattr(csv, "reader")
    assert run_embed(["a,b", "1,2", cell * count + "1"]) == 1
    assert f"line 3 is over the limit of {message}" in capsys.readouterr().err


def test_a_wide_table_costs_a_few_times_its_matrix(rng):
    wide = rng.normal(size=(12, 5000)).round(2)
    pd.DataFrame(wide).add_prefix("gene").to_csv("in.csv")
    assert run_embed(CLEAN, name="imports.csv") == 0
    tracemalloc.start()
    status = main(["embed", "in.csv", "--method", "pca", "-o", "out.csv"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0
    assert peak < 20 * wide.nbytes
    actual = np.array(read_output()["component1"], float)
    np.testing.assert_allclose(actual, PCA(1).fit_transform(wide)[:, 0], atol=1e-10)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(capsys, encoding):
    Path("in.csv").write_text("\n".join(prepend_column("city", ["Köln"] * 30)), encoding=encoding)
    command = ["embed", "in.csv", "--method", "pca", "-o", "out.csv"]
    assert main(command) == 1
    assert "in.csv is not utf-8 text. Save it as CSV in UTF-8, or pass" in capsys.readouterr().err
    assert main([*command, "--encoding", encoding]) == 0
    assert read_output()["city"] == ("Köln",) * 30


def test_gzip_is_read_and_a_damaged_file_is_named(capsys):
    packed = gzip.compress("\n".join(CLEAN).encode())
    Path("in.csv.gz").write_bytes(packed)
    assert main(["embed", "in.csv.gz", "--method", "pca", "-o", "out.npy"]) == 0
    np.testing.assert_allclose(np.load("out.npy"), PCA(2).fit_transform(X), atol=1e-12)
    for name, content in {
        "cut.gz": packed[:-20],
        "plain.gz": b"a,b",
        "cut.parquet": b"PAR1",
    }.items():
        Path(name).write_bytes(content)
        assert main(["embed", name]) == 1
        assert f"error: {name}" in capsys.readouterr().err


def test_text_needs_no_extra_and_parquet_names_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "karhunen.cli._arrow", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert run_embed(CLEAN) == 0
    assert run_embed(CLEAN, "-o out.parquet") == 1
    assert "needs pyarrow. Install karhunen with its 'cli' extra" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--separator ;;", "--skip-rows -1", "--encoding hex"])
def test_an_impossible_layout_cannot_be_parsed(option):
    with pytest.raises(SystemExit, match="2"):
        run_embed(CLEAN, option)


def test_a_space_after_every_separator_is_part_of_no_cell():
    rows = (f'{row.replace(",", ", ")}, "Lee, Ann"' for row in NUMBERS)
    assert run_embed(['"a", "b", "c", "name"', *rows], "--columns a b c") == 0
    assert read_output()["name"] == ("Lee, Ann",) * 30


def test_unnamed_and_repeated_columns_keep_the_names_that_saved_models_know(capsys):
    assert run_embed(["a,,a", *NUMBERS]) == 0
    assert "Columns used: a, column1, a_1" in capsys.readouterr().out


def test_labels_and_line_breaks_reach_every_format_as_text():
    texts = ["007", "NA", "a\rb", "a\nb", " x ", "a\tb"] * 5
    lines = prepend_column("label", (f'"{text}"' for text in texts))
    assert run_embed(lines, "-o out.tsv") == run_embed(lines, "-o out.parquet") == 0
    assert pq.read_table("out.parquet")["label"].to_pylist() == texts
    assert list(pd.read_csv("out.tsv", sep="\t", dtype=str, na_filter=False).label) == texts


def test_a_tall_table_keeps_its_rows_in_order(rng):
    tall = rng.normal(size=(700, 3))
    labels = ["", *(f"é{i}" for i in range(698)), ""]
    pd.DataFrame(tall, labels, list("abc")).to_csv("in.csv")
    assert main(["embed", "in.csv", "--method", "pca", "-o", "out.csv"]) == 0
    assert list(read_output()["index"]) == labels
    actual = np.array(read_output()["component1"], float)
    np.testing.assert_allclose(actual, PCA(1).fit_transform(tall)[:, 0], atol=1e-12)


def test_a_null_character_stays_in_its_text():
    assert run_embed(prepend_column("label", ["a\0"] * 30)) == 0
    assert read_output()["label"] == ("a\0",) * 30


def test_a_line_as_long_as_100_000_numbers_is_read():
    note = "x" * (100_000 * len(f"{-np.pi:.18e},"))
    assert run_embed([*CLEAN[:8], f"{note},{NUMBERS[7]}", *CLEAN[9:]]) == 0
    table = pd.read_csv("out.csv")
    assert table.name[7] == note
    np.testing.assert_allclose(table[["component1", "component2"]], PCA(2).fit_transform(X))


def test_text_is_passed_through_as_it_is_and_cannot_become_a_formula(capsys):
    texts = ["007", "NA", "a, b", 'say "x"', "#1", "é $x^$", "-", "-1.50", "=1+1", "@SUM(A1)"] * 3
    lines = prepend_column(
        '"the ""note"""', ('"' + text.replace('"', '""') + '"' for text in texts)
    )
    assert run_embed(lines, """--plot p.svg --color 'the "note"'""", "in[1]*.csv") == 0
    assert read_output()['the "note"'] == tuple("'" * (text[0] in "=@") + text for text in texts)
    summary = capsys.readouterr().out
    assert 'Columns used: a, b, c\nColumns passed through: the "note", name' in summary
    assert "6 cell(s)" in summary
    assert r"é \$x^\$" in [text.get_text() for text in plt.gca().get_legend().get_texts()]
    plt.close("all")
    assert run_embed(lines, "--verbatim") == 0
    assert list(read_output()['the "note"']) == texts


def test_parquet_keeps_types_and_a_saved_model_finds_its_columns():
    others = {"id": range(30), "ok": [True, None] * 15, "day": pa.array(range(30), pa.date32())}
    table = pa.table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2].astype(str), **others})
    pq.write_table(table, "in.parquet")
    options = ["-o", "out.parquet", "--save-model", "m.npz", "--include-rows"]
    assert main(["embed", "in.parquet", *options]) == 0
    scores = pq.read_table("out.parquet")
    assert scores.drop_columns(["component1", "component2"]).equals(pa.table(others))
    frame = pd.DataFrame(X, columns=list("abc"))[["c", "b", "a"]].assign(weight=1.5)[::-1]
    frame.to_csv("new.csv", index=False)
    assert main(["transform", "m.npz", "new.csv", "-o", "out.csv"]) == 0
    assert list(read_output()) == ["weight", "component1", "component2"]
    np.testing.assert_allclose(
        np.array(read_output()["component2"], float), scores["component2"][::-1], atol=1e-9
    )
    frame.drop(columns="b").to_csv("new.csv", index=False)
    assert main(["transform", "m.npz", "new.csv", "-o", "out.csv"]) == 1


def test_decimal_commas_in_a_parquet_column_of_text():
    columns = {"a": X[:, 0], "b": X[:, 1], "c": [str(x).replace(".", ",") for x in X[:, 2]]}
    pq.write_table(pa.table(columns), "in.parquet")
    assert main(["embed", "in.parquet", "--method", "pca", "--decimal-comma", "-o", "out.npy"]) == 0
    np.testing.assert_allclose(np.load("out.npy"), PCA(2).fit_transform(X), atol=1e-12)


def test_ppca_takes_missing_cells_but_not_invalid_ones():
    assert run_embed(replace_cell(""), "--method ppca -k 1") == 0
    assert run_embed(replace_cell("oops"), "--method ppca -k 1") == 1


@pytest.mark.parametrize("index", [pd.Index(7 * np.arange(30) ** 2), pd.RangeIndex(100, 130)])
def test_what_pandas_stores_as_integers_in_parquet_is_passed_through(index):
    frame = pd.DataFrame(X, index.rename("sample"), list("abc"))
    others = {"wait": pd.to_timedelta(range(30), "s"), "group": pd.Categorical([1, 2] * 15)}
    frame.assign(**others, tags=[[1, 2]] * 30).to_parquet("in.parquet")
    assert main(["embed", "in.parquet", "--method", "pca", "-o", "out.csv"]) == 0
    assert read_output()["sample"] == tuple(map(str, index))
    actual = np.array(read_output()["component1"], float)
    np.testing.assert_allclose(actual, PCA(1).fit_transform(X)[:, 0], atol=1e-12)


@pytest.mark.parametrize("values", [np.arange(30), np.arange(30) ** 2])
def test_keep_makes_a_feature_of_a_possible_id(values):
    assert run_embed(prepend_column("dose", values), "--keep dose") == 0
    actual = np.array(read_output()["component1"], float)
    np.testing.assert_allclose(actual, PCA(1).fit_transform(np.c_[values, X])[:, 0], atol=1e-10)


def test_a_range_index_is_dropped_once_arrow_has_filtered_the_rows():
    table = pa.Table.from_pandas(pd.DataFrame(X, pd.RangeIndex(100, 130), list("abc")))
    pq.write_table(table.filter(X[:, 0] > 0), "in.parquet")
    assert main(["embed", "in.parquet", "--method", "pca", "-o", "out.csv"]) == 0
    assert list(read_output()) == ["component1", "component2"]


def test_a_column_of_few_numbers_is_named(capsys):
    assert run_embed(prepend_column("lead", ["<LOD"] * 25 + [0.5] * 5)) == 0
    assert "Less than half numbers, so taken as text: lead." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "warns"),
    [
        ("date", "", True),
        ("Date of birth", "", True),
        ("orderDate", "", True),
        ("update", "", False),
        ("date", "--ignore date", False),
        ("date", "--columns date a", False),
        ("date", "--keep date", False),
    ],
)
def test_dates_stored_as_numbers_do_not_become_a_feature_silently(capsys, name, options, warns):
    assert run_embed(prepend_column(name, (45356 + i // 2 for i in range(30))), options) == 0
    assert (f"Used as features: {name}. If they are dates" in capsys.readouterr().err) == warns


def test_a_model_of_unnamed_columns_refuses_a_wider_file(capsys):
    assert run_embed(NUMBERS, "--save-model m.npz") == 0
    Path("new.csv").write_text("\n".join(f"{i % 7 / 8},{row}" for i, row in enumerate(NUMBERS)))
    assert main(["transform", "m.npz", "new.csv", "-o", "out.csv"]) == 1
    assert "X has 4 features" in capsys.readouterr().err


def test_two_columns_without_a_header_need_no_option():
    assert run_embed([f"{a},{b}" for a, b in X[:, :2]]) == 0
    actual = np.array(read_output()["component1"], float)
    np.testing.assert_allclose(actual, PCA(1).fit_transform(X[:, :2])[:, 0], atol=1e-12)
