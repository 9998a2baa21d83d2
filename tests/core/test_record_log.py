"""The append-only log of the result cache."""

import io

from slotseg.core.record_log import RecordLog


def test_truncated_log_keeps_its_complete_records():
    file = io.BytesIO()
    log = RecordLog(file)
    end_offsets = []
    for key in "abc":
        log[key] = key.encode() * 9
        end_offsets.append(file.tell())
    for size in range(end_offsets[-1] + 1):
        truncated = io.BytesIO(file.getvalue()[:size] + bytes(size % 2 * 64))
        RecordLog(truncated)["z"] = b"appended"
        reopened = RecordLog(truncated)
        assert [key in reopened for key in "abc"] == [offset <= size for offset in end_offsets]
        assert reopened["z"] == b"appended"
