"""YAML and category lists as people type them."""

import datetime

import pytest

from mumu_scoring.category_lists import read_category_list, read_numbered_categories
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert, parse_yaml, read_text
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Category

CHINA = datetime.timezone(datetime.timedelta(hours=8))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0123", 123),
        ("089", 89),
        ("1e-4", 1e-4),
        ("20_000", 20000),
        ("12:30", "12:30"),
        ("[yes, No, ON, off, 'no', y]", [True, False, True, False, "no", "y"]),
        ("[224,224]", [224, 224]),
        ("[6000,3000,1000]", [6000, 3000, 1000]),
        ("[0,1,2]", [0, 1, 2]),
        ("[000, 001, 002]", [0, 1, 2]),
        ("[0.1,0.05, 0.5]", [0.1, 0.05, 0.5]),
        ("{a: 1,b: 2}", {"a": 1, "b": 2}),
        ("{a: &a {x: 1, z: 1}, b: {<<: *a, x: 2}}", {"a": {"x": 1, "z": 1}, "b": {"x": 2, "z": 1}}),
        ("2026-03-01 08:00:00+08:00", datetime.datetime(2026, 3, 1, 8, tzinfo=CHINA)),
        ("a:\n\xa0 b:\xa0c\xa0d", {"a": {"b": "c\xa0d"}}),
        ("", None),
    ],
)
def test_yaml_values(text, value):
    assert parse_yaml(text, "--set") == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prizes: {amounts: [6,000, 3,000, 1,000]}", "comma in 6,000"),
        ("[6,000,3,000]", "comma in 6,000"),
        ("[6, 000, 3, 000]", "comma in 6,000"),
        ("{beta: 0, 001}", "comma in 0,001"),
        ("[1,500, 900]", "comma in 1,500"),
        ("[1,5, 2,5]", "comma in 1,5"),
        ("[0,5, 1]", "comma in 0,5"),
        ("{validation: 20,000}", "comma in 20,000"),
        ("{beta: 0,001, gamma: 1}", "comma in 0,001"),
        ("a: 1\na: 2", "line 2 .* the key 'a' is repeated"),
        ("[\n" * 3000 + "]" * 3000, "nested too deeply"),
        ("{a: " * 3000 + "}" * 3000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_yaml_faults_are_named(text, message):
    with pytest.raises(MumuError, match=message):
        parse_yaml(text, "rules.yaml")


def test_a_number_sign_that_cuts_a_sentence_is_said(caplog):
    parse_yaml("steps: 900 #1000\nname: mine # 2nd\ntitle: 'Round #2'\n# reason: Rule #1", "jury.yaml")
    assert not caplog.text
    assert parse_yaml("- reason: It breaks rule #3.", "jury.yaml") == [{"reason": "It breaks rule"}]
    assert '"#3." is read as a comment' in caplog.text


def test_a_comma_in_a_block_value_is_named():
    with pytest.raises(MumuError, match="comma makes 20,000 a text"):
        convert(parse_yaml("validation: 20,000", "recipe"), dict[str, int], "recipe")


@pytest.mark.parametrize("amounts", ["[1,500]", "[1,500,1,200]", "[6.000, 3.000]", "[6，000， 3，000]"])
def test_prizes_with_thousands_separators_are_refused(tmp_path, amounts):
    (tmp_path / "rules.yaml").write_text(f"prizes: {{amounts: {amounts}}}", encoding="utf-8")
    with pytest.raises(MumuError, match="thousands separator"):
        load_rules(tmp_path / "rules.yaml")


def test_a_legacy_code_page_names_excels_choice(tmp_path):
    (tmp_path / "teams.csv").write_bytes("队名,学校".encode("gbk"))
    with pytest.raises(MumuError, match="CSV UTF-8"):
        read_text(tmp_path / "teams.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# my classes\nperson  # people\n\n traffic light\nno\nperson\n"),
        ("a.txt", "0: person\n1: traffic light\n2: no"),
        ("a.txt", "1\tperson\n2\ttraffic light\n3\tno"),
        ("a.txt", "1. person\n2) traffic light\n3 no"),
        ("a.txt", "0: person, 1: traffic light, 2: no"),
        ("a.txt", "0: person, 1: traffic light,\n2: no"),
        ("a.txt", "(1) person\n2=traffic light\n3-no"),
        ("a.txt", "person 0\ntraffic light: 1\nno\t2"),
        ("a.txt", "My classes:\nperson #people\ntraffic light // signals\nno"),
        ("a.txt", "person, traffic light, and no."),
        ("a.txt", "{0: 'person', 1: 'traffic light', 2: 'no'}"),
        ("a.py", "# COCO\nCLASSES = (\n    'person', 'traffic light',\n    'no',\n)\n"),
        ("a.txt", "names = ['person', 'traffic light', 'no']"),
        ("a.json", '{"person": 0, "traffic light": 1, "no": 2}'),
        ("a.txt", "- person\n- traffic light\n- no"),
        ("a.txt", "person, traffic light, no,"),
        ("a.txt", "person, traffic light,\nno"),
        ("a.txt", "person，traffic light、no"),
        ("a.txt", "person . traffic light . no ."),
        ("a.txt", "'person',\n\"traffic light\",\n'no'"),
        ("a.txt", "['person', 'traffic light', 'no']"),
        ("a.csv", "id;name;note\n1;person;x\n2;traffic light;\n;;\n3;no;"),
        ("a.csv", 'sep=,\nMy classes\nid,name\n1,person\n2,"traffic\nlight"\nid,name\n3,no'),
        ("a.csv", "1,person\n2,traffic light\n3,no"),
        ("a.csv", "Class\nperson\ntraffic light\nno"),
        ("data.yaml", "path: x\nnames:\n  0: person\n  1: traffic light\n  2: no\n"),
        ("data.yaml", "nc: 3\nnames: [person, traffic light, no]"),
        ("a.json", '["person", "traffic light", "no"]'),
        ("a.json", '{"0": "person", "1": "traffic light", "2": "no"}'),
        ("a.json", '{"categories": [{"id": 1, "name": "person"}, {"name": "traffic light"}, "no"]}'),
    ],
)
def test_category_lists(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-16", newline="\r\n")
    assert read_category_list(tmp_path / name) == tuple(map(Category, ("person", "traffic light", "no")))


def test_numbers_synonyms_and_odd_names(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("3: tench, Tinca tinca\n7: goldfish")
    assert read_numbered_categories(path) == {3: Category("tench", ("Tinca tinca",)), 7: Category("goldfish")}
    path.write_text('label\n35 mm camera\nc# book\nmen\'s shoe\n"nut, bolt"')
    names = ["label", "35 mm camera", "c# book", "men's shoe", "nut, bolt"]
    assert [category.name for category in read_category_list(path)] == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "name,id\ndog,1\ncat,0"),
        ("a.csv", "id,name\n1.0,dog\n0.0,cat"),
        ("a.csv", ",Class ID,Class name\n0,1,dog\n1,0,cat"),
        ("a.csv", "class,name\n1,dog\n0,cat"),
        ("a.txt", "dog 1\ncat 0"),
        ("a.json", '{"categories": [{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}]}'),
    ],
)
def test_class_numbers_are_the_files_own(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    assert read_numbered_categories(tmp_path / name) == {0: Category("cat"), 1: Category("dog")}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.txt", "10 euro\n5 cent", 'as in "10 euro", are left out'),
        ("a.csv", "name,novel\ndog,no", "not used: novel"),
        ("a.txt", "person bicycle car bus train truck boat", "do not look like names"),
    ],
)
def test_a_doubtful_reading_is_said(tmp_path, caplog, name, text, warning):
    (tmp_path / name).write_text(text)
    read_category_list(tmp_path / name)
    assert warning in caplog.text


def test_an_empty_rules_file_is_said(tmp_path, caplog):
    (tmp_path / "rules.yaml").write_text("# weights: {tagging: 1}\n")
    assert load_rules(tmp_path / "rules.yaml") == load_rules() and "changes nothing" in caplog.text


@pytest.mark.parametrize(
    "names", [["10 euro", "20 euro"], ["boeing 737", "airbus 320"], ["size 0", "size 1"]]
)
@pytest.mark.parametrize("joint", ["\n", ", "])
def test_numbers_that_are_part_of_names(tmp_path, names, joint):
    (tmp_path / "a.txt").write_text(joint.join(names))
    assert [category.name for category in read_category_list(tmp_path / "a.txt")] == names


@pytest.mark.parametrize("text", ["item {\n id: 1\n name: 'cat'\n}", "| 0 | cat |\n| 1 | dog |", "0\n1"])
def test_markup_is_not_taken_for_names_in_silence(tmp_path, caplog, text):
    (tmp_path / "a.txt").write_text(text)
    read_category_list(tmp_path / "a.txt")
    assert "do not look like names" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [("# none\n", "names no category"), ("a, b\nc", "may be several"), ("0: a\nb", "number of its own")],
)
def test_unclear_category_lists(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(MumuError, match=message):
        read_category_list(tmp_path / "a.txt")
