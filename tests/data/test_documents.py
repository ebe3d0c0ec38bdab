"""The tag and the version at the head of every stored JSON file."""

import pytest

from keras_pacbayes import _files as files

TAG = '"format": "keras-pacbayes monitor"'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not a keras-pacbayes monitor"),
        ('{"format_version": 1}', "not a keras-pacbayes monitor"),
        ('{"format": "keras-pacbayes certificate", "format_version": 1}', "not a keras-pacbayes"),
        ('{"format": "\\ud800", "format_version": 1}', "not a keras-pacbayes"),
        ("{" + TAG + "}", "no valid `format_version`"),
        *(
            ("{" + TAG + f', "format_version": {version}' + "}", "no valid `format_version`")
            for version in ("0", "true", "1.0", '"1"')
        ),
        ("{" + TAG + ', "format_version": 3}', "Upgrade"),
        ("{" + TAG + ', "n": 1, "n": 2}', "appears twice"),
    ],
)
def test_a_wrong_head_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        files.parse_json(text.encode(), "file.json", "monitor", 2)
