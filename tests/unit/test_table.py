"""Tables and lists of shapes."""

import csv
import gzip
import io
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads import Workload
from lt_tuner.workloads.files import read_file
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.table import MAX_ROWS, read_table
from lt_tuner.workloads.text import MAX_BYTES
from tests.helpers import ROOT

TABLE = "m,n,k,dtype,layout\n16,4096,1024,bf16,nt\n1100,8,32,fp32,tn\n"
TABLE_KEYS = ["matmul 16x4096x1024 bf16 nt", "matmul 1100x8x32 fp32 tn"]
LIST_KEYS = ["matmul 16x4096x1024 fp16 nn", "matmul 1100x8x32 fp16 nn"]

TABLES = {
    "plain": TABLE,
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "semicolons": "sep=;\n" + TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "aligned": TABLE.replace(",", "    "),
    "padded": TABLE.replace(",", " , ").upper(),
    "markdown": "|m|n|k|dtype|layout|\n|-|-|-|-|-|\n| 16 | 4096 | 1024 | bf16 | nt |\n|1100|8|32|fp32|tn|",
    "title and empty rows": "Our shapes,,\n,,,,\n" + TABLE + ",,,,\n\n",
    "comments": "# m,n,k\n" + TABLE + "# 1,1,1,fp16,nn\n#2,2,2,fp16,nn\n",
    "numpy": "# m n k dtype layout\n1.600e+01 4.096e+03 1.024e+03 bf16 nt\n1100 8 32 fp32 tn",
    "pandas": ",m,n,k,dtype,layout\n0,16.0,4096.0,1024.0,torch.bfloat16,nt\n1,1100,8,32,float32,tn",
    "spreadsheet": '"m","n","k","dtype","layout"\n="16","4,096",\'1024,bf16,nt\n"1,100",8,32,fp32,tn\x1a',
    "reordered": "Layout,K,Precision,M,N\nnt,1024,bf16,16,4096\ntn,32,fp32,1100,8",
    "shape column": 'shape,data type,layout\n16x4096x1024,bf16,nt\n"1100, 8, 32",fp32,tn',
    "a second header": "m,n,k,dtype,layout\n16,4096,1024,bf16,nt\n\nlayout,n,k,m,type\ntn,8,32,1100,fp32",
    "a quote in a comment": TABLE.replace("nt\n", 'nt\n# see,"this\n'),
    "every column of a spreadsheet": "".join(
        line + "\t" * 16_384 + "\n" for line in f"A 1\n{TABLE}".replace(",", "\t").split("\n")
    ),
    "joined": TABLE + "\ufeff" + TABLE,
}
LISTS = {
    "plain": "16x4096x1024\n1100x8x32",
    "mixed": "16 × 4,096 × 1,024\n\n1100 8 32\n",
    "comments": "# m n k\n16x4096x1024  # decode\n#1x1x1\n1100x8x32#prefill",
    "heading as a comment": "# shape\n16,4096,1024\n1100,8,32",
    "bullets": "- 16x4096x1024\n* 1100x8x32",
    "numbered": "1. 16x4096x1024\n2) 1100x8x32",
    "python": '[\n "16x4096x1024",\n (1100, 8, 32),\n]',
    "floats": "16.0,4096.0,1024.0\n1.100E+03,8,32",
    "quoted thousands": '16,"4,096","1,024"\n"1,100","8","32"',
    "spaced thousands": "16;4 096;1 024\n1 100;8;32",
}


@pytest.fixture
def read(tmp_path):
    warnings.simplefilter("error", LtTunerWarning)  # pytest restores the filters after each test

    def keys(content, shapes=(), **options):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        demands = Workload(shapes=shapes, files=[path]).entries(ProblemOptions(**options))
        return [each.problem.key for each in demands]

    return keys


def test_the_benchmark_suite_is_read_row_for_row(read):
    text = (ROOT / "benchmarks/gemm-suite.csv").read_text()
    rows = [line.split(",") for line in text.splitlines()[1:]]
    assert [key.split()[1:4] for key in read(text)] == [["x".join(row[:3]), *row[3:5]] for row in rows]


@pytest.mark.parametrize("form", TABLES)
def test_forms_of_a_table(read, form):
    assert read(TABLES[form]) == TABLE_KEYS


@pytest.mark.parametrize("form", LISTS)
def test_forms_of_a_list(read, form):
    assert read(LISTS[form]) == LIST_KEYS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(read, encoding):
    assert read("16×4096×1024\r\n1100×8×32\r\n".encode(encoding)) == LIST_KEYS


def test_gzip(read):
    assert read(gzip.compress(TABLE.encode())) == TABLE_KEYS


def test_options_fill_in_only_what_the_file_leaves_unsaid(read):
    assert read("m,n,k,dtype,batch size\n2,2,2,fp32,\n3,3,3,n/a,4\n4,4,4", dtype="bf16", layout="tt") == [
        "matmul 2x2x2 fp32 tt",
        "matmul 3x3x3 bf16 tt batch=4",
        "matmul 4x4x4 bf16 tt",
    ]


def test_a_scans_shape_may_be_one_length(read):
    keys = read("2^20\n1000\n", shapes=[77], op="cumsum")
    assert keys == [f"cumsum 1x{length}x1 fp16" for length in (77, 2**20, 1000)]


def test_every_option_can_be_a_column(read):
    header = "op,m,n,k,dtype,dtype_b,out-dtype,Scale Mode,fast_accum,epilogue\n"
    assert read(header + "scaled_mm,16,32,64,e4m3,e5m2,half,rowwise,TRUE,bias") == [
        "scaled_matmul 16x32x64 fp8_e4m3 nt b=fp8_e5m2 out=fp16 scale=row fast_accum bias"
    ]


def test_a_column_may_say_whether_there_is_a_bias(read):
    table = "M,N,K,bias,dtype\n8,256,512,True,torch.bfloat16\n8,384,512,False,torch.bfloat16"
    assert read(table, layout="nt") == ["matmul 8x256x512 bf16 nt bias", "matmul 8x384x512 bf16 nt"]
    assert [key.split()[-1] for key in read(table, epilogue="bias_relu")] == ["bias_relu", "relu"]


@pytest.mark.filterwarnings("ignore:.*(ignoring|like a row)")
@given(st.lists(st.text(',;"\n\t #1a', max_size=6), min_size=1, max_size=4))
def test_no_note_hides_a_row(notes):
    stream, findings = io.StringIO(), Findings("shapes.csv")
    csv.writer(stream, lineterminator="\n").writerows(
        [["m", "n", "k", "note"], *([m, 8, 8, note] for m, note in enumerate(notes, 1))]
    )
    read_table(stream.getvalue(), ProblemOptions(), findings)
    assert [each.problem.m for each in findings.finish("")] == list(range(1, len(notes) + 1))


def test_counts_add_up_over_repeated_rows(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text('m,n,k,Calls\n2,2,2,"1,000"\n3,3,3,\n2,2,2,5.0\n3,3,3\n')
    assert [each.count for each in read_file(path, ProblemOptions())] == [1005, 2]


@pytest.mark.parametrize("content", ["m,n,k\n1 - 512,64,32", "shape\n1-512x64x32", "1-512x64x32"])
def test_a_range_of_m(read, content):
    assert read(content) == ["matmul 1-512x64x32 fp16 nn"]


def test_each_problem_comes_once_in_the_order_given(read):
    assert read("1100x8x32\n16x4096x1024\n1100,8,32", shapes=["16x4096x1024"]) == LIST_KEYS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Llama 3 8B\n16x4096x1024\n1100x8x32", "line 1 holds no shape: 'Llama 3 8B'"),
        ("m,n,k\n16,4096,1024\n1100,8,32\nTotal,,", "line 4 holds no shape"),
        ("name,m,n,k\nq,16,4096,1024\ntotal_q,1100,8,32\nTotal:,1116,4104,1056", "skipped 1 row of totals"),
        ("m,n,k,count\n16,4096,1024,1\n1100,8,32,\n5,5,5,0", "skipped 1 row with a count of 0"),
        ("5,5,5\nm,n,k\n16,4096,1024\n1100,8,32", "skipped 1 row above the header"),
        ("m,n,k\nA,,\n16,4096,1024\nB,,\n1100,8,32", "skipped 2 lines of text"),
        (
            "name,m,n,k,dtpye,transa\nq,16,4096,1024,bf16,T\nv,1100,8,32,bf16,T",
            "ignoring 'name', 'dtpye', 'transa'$",
        ),
        ('m,n,k,note\n16,4096,1024,"qkv\n"\n1100,8,32,"\n\n# x\n"', "shapes.csv: ignoring 'note'$"),
        (
            'm,n,k,note\n16,4096,1024,"a,\n1,2,3"\n1100,8,32,',
            r"1 line like a row, inside a quoted cell \(line 3",
        ),
        ("name,m,n,k\nq,16,4096,1024\n#2,5,5,5\nv,1100,8,32", r"1 row that starts with # \(line 3"),
    ],
)
def test_what_is_passed_over_is_named(read, content, message):
    with pytest.warns(LtTunerWarning, match=message):
        assert read(content) == LIST_KEYS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no shapes"),
        ("m,n,k\n", "holds no shapes"),
        ("m,n,k\n\n2,2,2\n2,,2", "line 4: no value for N"),
        ("m,n,k\n2,2,2\n#REF!,2,2", "line 3: M must be .* not '#REF!'"),
        ("m,n,k\n2,2,2\n#N/A,2,2", "line 3: no value for M"),
        ("m;n;k\n4.096;2;2", "line 2: M '4.096' is ambiguous"),
        ("m,n,k\n1.15E+04,2,2", "line 2: M .* may have been rounded"),
        ("m,n,k\n1,100,2,2", "line 2: 4 cells under a header of 3"),
        ("m,n,k,notes\n4,096,2,2", "line 2: N '096' .* thousands separator"),
        ("m,n,k,dtype\n2,2,2,fp17", "line 2: unknown dtype 'fp17'"),
        ("m,n,k,count\n2,2,2,-1", "line 2: count must be"),
        ("m,n,k\n8-2,2,2", "line 2: a range of M must rise"),
        ("m,n,k,M\n2,2,2,3", "more than one column for m"),
        ('m,n,k,note\n2,2,2,"open\n3,3,3,b', "line 2: a quote in this row is not closed"),
        ('m,n,k,note\n2,2,2,"open\n3,3,3,"b"\n4,4,4', "line 2: a quote in this row is not closed"),
        ("m,n,k,bias,epilogue\n2,2,2,no,bias", "line 2: .* but the column bias says no"),
        ("shape,m,n,k\n2x3x4,2,4,3", "line 2: the shape is 2x3x4, but m, n and k give 2x4x3"),
        ("2x2x2\n" + "a" * 2**18, "line 2: it is over the limit of 131,072 characters"),
        ("2x2x2\n2x2", "line 2: .* has 2 sizes"),
        ("2x2x2\nand more", "line 2: shape 'and more'"),
        ("NaN,2,2\n2,2,2", "line 1: .* not 'nan'"),
        ("#DIV/0!,2,2\n2,2,2", "line 1: .* not '#div/0!'"),
        ('"1,100","512"', "line 1: .* has 2 sizes"),
        ("MxKxN\n2x3x4", "line 1: shapes are read as MxNxK, not MxKxN"),
        ("# n, m, k\n2x3x4", "line 1: shapes are read as MxNxK, not NxMxK"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"\x7fELF\x00\x00", "not a text file"),
        (gzip.compress(TABLE.encode(), mtime=0)[:30], "cannot read"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content)
    assert "shapes.csv" in str(caught.value)


def test_limits(read):
    with pytest.raises(InputError, match="limit of 100,000 rows"):
        read("2x2x2\n" * (MAX_ROWS + 1))
    with pytest.raises(InputError, match="limit of 16 MiB"):
        read(gzip.compress(b" " * (MAX_BYTES + 1), 1))


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot read .*{cause}"):
        read_file(tmp_path / name, ProblemOptions())


@pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
@given(st.integers(0, len(TABLE)), st.text(',;"\n\t #x.-e', min_size=1, max_size=3))
def test_stray_punctuation_gives_problems_or_an_error_that_names_the_file(position, stray):
    findings = Findings("shapes.csv")
    try:
        read_table(TABLE[:position] + stray + TABLE[position:], ProblemOptions(), findings)
        outcome = findings.finish("")
    except InputError as error:
        outcome = str(error).startswith("shapes.csv")
    assert outcome
