from onepass._report import Entry, Report


def test_a_fuse_report_groups_its_entries():
    report = Report([Entry("a", "Norm", ""), Entry("b", "Norm", "")], [Entry("", "GRU", "why")])
    assert str(report).splitlines() == [
        "Fused 2",
        "    2 Norm (a, ...)",
        "Skipped 1",
        "    1 GRU: why (the model itself)",
    ]


def test_a_quantize_report_gives_the_share_and_the_sizes():
    report = Report(left_in_float=[Entry("head", "Linear", "skipped")], notes=["A note."])
    report.weights, report.int8_weights = 8, 2
    report.bytes_before, report.bytes_after = 2_500_000, 900
    assert str(report).splitlines() == [
        "Nothing was quantized.",
        "Left in float 1",
        "    1 Linear: skipped (head)",
        "25.0% of the weights are in int8. Size: 2.5 MB -> 900 bytes.",
        "A note.",
    ]


def test_control_characters_are_escaped_and_other_text_is_kept():
    report = Report([Entry("\x1b[2J\n层", "\x9b", "\u202e")], notes=["\r"])
    assert str(report) == "Fused 1\n    1 \\x9b: \\u202e (\\x1b[2J\\n层)\n\\r"
