"""Label files of many kinds. The model's best classes are 0, 1 and 2, in that order."""

import numpy as np
import pytest

from weldnn.errors import InputError
from weldnn.interface import TensorInfo
from weldnn.tools.labels import Labels


def best_labels(tmp_path, text, name="labels.txt"):
    (tmp_path / name).write_bytes(text.encode())
    info = TensorInfo("scores", (1, 3), np.dtype(np.float32))
    top = Labels(tmp_path / name).best({"scores": np.float32([[0.5, 0.3, 0.2]])}, [info], 3)
    return [entry["label"] for entry in top]


@pytest.mark.parametrize(
    "text",
    [
        "café\n7 up\nice tea",
        "\ufeffcafé\r\n7 up\r\nice tea\r\n\r\n",
        "café \r\r7 up\rice tea\r",
        "0 café\n1 7 up\n2 ice tea\n",
        "1. café\n2. 7 up\n3. ice tea\n",
        "2:ice tea\n0:café\n1:7 up\n",
        'index,name\n0,café\n1,"7 up"\n2,ice tea\n',
        "{0: 'café',\n 1: '7 up',\n 2: 'ice tea'}\n",
        "[2] ice tea\n[0] café\n[1] 7 up\n",
        "ice tea 2\ncafé 0\n7 up 1\n",
        "Drinks\n7 up: 2\ncafé: 1\nice tea: 3\n",
        "background\ncafé\n7 up\nice tea\n",
        "0\tbackground\n1\tcafé\n2\t7 up\n3\tice tea\n",
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    assert best_labels(tmp_path, text) == ["café", "7 up", "ice tea"]


@pytest.mark.parametrize(
    "text",
    [
        'index,mid,display_name\n0,/m/a,café\n1,/m/b,7 up\n2,/m/c,"tea, iced"\n',
        '"Label";"ID";\r\n"7 up";"1.0";\r\n;;\r\n"café";"0.0";\r\n"tea, iced";"2.0";\r\n',
        "Drinks\nname\tprice\ncafé\t3\n7 up\t2\ntea, iced\t2\n",
    ],
)
def test_label_tables(tmp_path, text):
    assert best_labels(tmp_path, text, "labels.csv") == ["café", "7 up", "tea, iced"]


def test_labels_keep_their_places(tmp_path):
    assert best_labels(tmp_path, "0 tea\n2 milk\n") == ["tea", "class 1", "milk"]
    assert best_labels(tmp_path, "tea\n\nmilk\n") == ["tea", "class 1", "milk"]
    assert best_labels(tmp_path, "1 euro\n2 euros\n5 euros\n") == ["1 euro", "2 euros", "5 euros"]
    for text in ("tea\nmilk\n", "drinks\ntea\nmilk\nwater\n", ""):
        with pytest.raises(InputError, match="wanted one line for each class"):
            best_labels(tmp_path, text)


@pytest.mark.parametrize("name", ["labels.csv", "labels.txt"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("headings", "row"),
    [
        ("class_index,class_name", "{number},{name}"),
        ("label,name", "{number},{name}"),
        ("name,label", "{name},{number}"),
        ("Class,Label", "{number},{name}"),
        ("Class,Label", "{name},{number}"),
        ("ClassId,SignName", "{number},{name}"),
        ("species,Class No.,legs", "{name},{number},4"),
        ("# category_id,category", '"{number}.0","{name}"'),
        (",label,name", "{place},{number},{name}"),
        ("id,target,parent_id,name", "90{place},{number},1,{name}"),
        ("Nummer,Bezeichnung", "{number},{name}"),
        ("Exported,2024\nLabels\nname,idx,", "{name},{number},"),
        ("", "{number},{name}"),
        ("", "{name},{number}"),
        ("My classes", "{name},{number}"),
    ],
)
def test_a_column_of_numbers_decides_the_classes(tmp_path, headings, row, first, delimiter, name):
    classes = [(2, "ant"), (0, "bee"), (1, "cat")]
    rows = [
        row.format(place=place, number=number + first, name=label)
        for place, (number, label) in enumerate(classes)
    ]
    text = "\n".join([headings, *rows]).replace(",", delimiter)
    assert best_labels(tmp_path, text, name) == ["bee", "cat", "ant"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,name\n2,ant\n0,bee\n", ["bee", "class 1", "ant"]),
        ("label,name\n3,ant\n1,bee\n", ["bee", "class 1", "ant"]),
        ("label,name\n2,ant\n1,bee\n", ["class 0", "bee", "ant"]),
        ("label,name\n3,ant\n0,background\n1,bee\n2,cat\n", ["bee", "cat", "ant"]),
        ("id,name\n1,ant\n13,bee\n90,cat\n", ["ant", "bee", "cat"]),
        ("id,name\nn07,ant\nn01,bee\nn03,cat\n", ["ant", "bee", "cat"]),
        ("year,name\n1999,ant\n1980,bee\n2001,cat\n", ["ant", "bee", "cat"]),
        ("animal,y\nant,2\nbee,0\ncat,1\n", ["bee", "cat", "ant"]),
        ("index,label\n2,10\n0,20\n1,50\n", ["20", "50", "10"]),
        ("label\n2\n0\n1\n", ["2", "0", "1"]),
        ("n07,2,ant\nn01,0,bee\nn03,1,cat\n", ["n01, bee", "n03, cat", "n07, ant"]),
        ("id,name\n2,ant, emmet\n0,bee\n1,cat\n", ["bee", "cat", "ant, emmet"]),
        ("id\tname\n2\tant, a, b, c\n0\tbee, d\n1\tcat, e\n", ["bee, d", "cat, e", "ant, a, b, c"]),
        ("ant,2.0e+00\nbee,0.0e+00\ncat,1.0e+00\n", ["bee", "cat", "ant"]),
        ("ant, emmet,2\nbee,0\ncat, a, b,1\n", ["bee", "cat, a, b", "ant, emmet"]),
        ("yes\nno\ntarget\n", ["yes", "no", "target"]),
        ("2,name\n0,label\n1,id\n", ["label", "id", "name"]),
    ],
)
def test_gaps_other_numbers_and_awkward_names(tmp_path, text, expected):
    assert best_labels(tmp_path, text, "labels.csv") == expected


@pytest.mark.parametrize(
    "names",
    [
        ["class 1", "class 3", "class 2"],
        ["ant, emmet", "label", "bee, 2"],
        ["door 1", "door 2", "gate 3"],
        ["2", "0", "1"],
        ["Boeing 737", "Apollo 1", "Area 51"],
    ],
)
def test_a_list_is_not_mistaken_for_a_table(tmp_path, names):
    assert best_labels(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "id,label,name\n1,2,ant\n2,0,bee\n3,1,cat\n",
            "column 'id' and column 'label' number the classes",
        ),
        (
            "name,rank\nant,3\nbee,1\ncat,2\n",
            "column 'rank' and the order of the rows number the classes",
        ),
        ("label,name\n0,ant\n2,bee\n\n2,cat\n", "lines 3 and 5 both have the number 2 in column 'label'"),
        ("0,ant\n0,bee\n2,cat\n", "lines 1 and 2 both have the number 0 in column 1"),
        ("label,name\n2,ant\nO,bee\n1,cat\n", "line 3 has 'O' in column 'label', wanted a class number"),
        ("label,name\n2,ant\n,bee\n1,cat\n", "line 3 has '' in column 'label'"),
        ("label,name\n-1,ant\n0,bee\n1,cat\n", "line 2 has '-1' in column 'label'"),
        ("class_index,class_name\n2,\n0,\n1,\n", "no column holds names"),
        ("id,name\n30,ant\n10,bee\n20,cat\n", "3 labels, numbered from 10 to 30 in column 'id'"),
        ("id,name\n0,ant\n1,bee\n5,cat\n", "numbered from 0 to 5"),
        ("id,name\n0,ant\n1,bee\n", "numbered from 0 to 1"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        best_labels(tmp_path, text, "labels.csv")
