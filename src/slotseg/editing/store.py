"""The SQLite database in which an output directory keeps its edits, apart from the results.

An edited image is stored whole, as one row for each revision, under a key made of its content.
It therefore outlives any change of model or settings, and undo is the deletion of a row.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from slotseg.core.errors import SlotsegError
from slotseg.core.palette import decode_labels, encode_labels
from slotseg.editing.annotation import ImageAnnotation, ObjectInfo
from slotseg.editing.decisions import Decisions

EDITS_FILE = "edits.sqlite"
UNEDITED = 0
"""The revision of an image that has no edits."""

_LOCK_TIMEOUT_SECONDS = 30
_SCHEMA = """
CREATE TABLE IF NOT EXISTS decisions (
    section TEXT, key TEXT, value TEXT, PRIMARY KEY (section, key)
);
CREATE TABLE IF NOT EXISTS classes (key TEXT PRIMARY KEY, name TEXT);
CREATE TABLE IF NOT EXISTS revisions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, image_key TEXT, is_done INTEGER, objects TEXT, labels BLOB
);
CREATE INDEX IF NOT EXISTS revisions_by_image ON revisions (image_key);
CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY);
"""

Section = Literal["thresholds", "names", "merges", "dropped"]


class StaleRevisionError(SlotsegError):
    """An edit was made on a revision of an image that is no longer the latest."""

    def __init__(self) -> None:
        super().__init__(
            "This image was changed in another tab or by a new job, so the edit was not applied. "
            "Repeat it on the current masks."
        )


class EditedImage(NamedTuple):
    """The latest revision of an edited image, without its label map.

    Attributes:
        revision: An id that is never reused.
        is_done: Whether the user marked the image as fully corrected.
        objects: The objects by id.
    """

    revision: int
    is_done: bool
    objects: dict[int, ObjectInfo]


class Edits(NamedTuple):
    """A consistent snapshot of an `EditStore`.

    Attributes:
        decisions: The decisions about classes.
        class_names: The default name of every class that an edit may refer to, by class key, in
            the order in which they were first stored.
        images: The edited images, by image key.
    """

    decisions: Decisions
    class_names: dict[str, str]
    images: dict[str, EditedImage]


def get_image_key(digest: str, frame_index: int) -> str:
    """Returns the key of the frame at `frame_index` of the file whose content has `digest`."""
    return f"{digest}:{frame_index}"


class EditStore:
    """The edits of one output directory. Each method is one transaction.

    Every method raises `SlotsegError` if the database is corrupt or cannot be written.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / EDITS_FILE

    def read_version(self) -> int:
        """Returns a number that increases with every change."""
        with self._open_transaction() as database:
            return database.execute("SELECT max(id) FROM changes").fetchone()[0] or 0

    def read_edits(self, image_keys: Collection[str]) -> Edits:
        """Returns the decisions, and the edited images among `image_keys`."""
        with self._open_transaction() as database:
            sections: dict[str, dict] = {"thresholds": {}, "names": {}, "merges": {}, "dropped": {}}
            for section, key, value in database.execute("SELECT * FROM decisions"):
                sections[section][key] = json.loads(value)
            class_names = dict(database.execute("SELECT key, name FROM classes ORDER BY rowid"))
            rows = database.execute(
                "SELECT image_key, id, is_done, objects FROM revisions "
                "WHERE id IN (SELECT max(id) FROM revisions GROUP BY image_key)"
            )
            images = {
                image_key: EditedImage(revision, bool(is_done), _decode_objects(objects))
                for image_key, revision, is_done, objects in rows
                if image_key in image_keys
            }
        decisions = Decisions(
            min_percentage=sections["thresholds"].get("confidence", 0),
            names=sections["names"],
            merges=sections["merges"],
            dropped=set(sections["dropped"]),
        )
        return Edits(decisions, class_names, images)

    def read_annotation(self, revision: int) -> ImageAnnotation:
        """Returns the masks and objects of `revision`.

        Raises:
            StaleRevisionError: `revision` has been undone.
        """
        with self._open_transaction() as database:
            query = "SELECT labels, objects FROM revisions WHERE id = ?"
            row = database.execute(query, (revision,)).fetchone()
        if row is None:
            raise StaleRevisionError
        return ImageAnnotation(decode_labels(row[0]), _decode_objects(row[1]))

    def set_decision(
        self, section: Section, key: str, value: object, class_names: Mapping[str, str]
    ) -> None:
        """Stores one entry of the decisions.

        Args:
            section: The field of `Decisions` that the entry belongs to.
            key: A class key, or "confidence" in the section "thresholds".
            value: The entry's value. None deletes the entry.
            class_names: The default names of the current classes, by class key.
        """
        with self._open_transaction(class_names) as database:
            if value is None:
                query = "DELETE FROM decisions WHERE section = ? AND key = ?"
                database.execute(query, (section, key))
            else:
                query = "INSERT OR REPLACE INTO decisions VALUES (?, ?, ?)"
                database.execute(query, (section, key, json.dumps(value)))

    def add_revision(
        self,
        image_key: str,
        base_revision: int,
        annotation: ImageAnnotation,
        is_done: bool,
        class_names: Mapping[str, str],
    ) -> None:
        """Stores a new revision of an image.

        Args:
            image_key: The image, from `get_image_key`.
            base_revision: The revision that `annotation` was derived from.
            annotation: The image's masks and objects.
            is_done: Whether the image is fully corrected.
            class_names: The default names of the current classes, by class key.

        Raises:
            StaleRevisionError: `base_revision` is not the image's latest revision.
        """
        objects = json.dumps([[key, *info] for key, info in annotation.objects.items()])
        row = image_key, is_done, objects, encode_labels(annotation.labels)
        with self._open_transaction(class_names) as database:
            _require_latest_revision(database, image_key, base_revision)
            database.execute("INSERT INTO revisions VALUES (NULL, ?, ?, ?, ?)", row)

    def delete_revision(self, image_key: str, revision: int) -> None:
        """Undoes `revision` of the image with `image_key`.

        Raises:
            StaleRevisionError: `revision` is not the image's latest revision.
        """
        with self._open_transaction({}) as database:
            _require_latest_revision(database, image_key, revision)
            database.execute("DELETE FROM revisions WHERE id = ?", (revision,))

    @contextmanager
    def _open_transaction(
        self, class_names: Mapping[str, str] | None = None
    ) -> Iterator[sqlite3.Connection]:
        """Opens a read transaction, or a write transaction that also stores `class_names`."""
        is_write = class_names is not None
        # Reading never creates the file.
        location = self.path if is_write or self.path.exists() else ":memory:"
        try:
            connection = sqlite3.connect(
                location, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None
            )
            with closing(connection) as database:
                database.executescript(_SCHEMA)
                database.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
                if class_names is not None:
                    database.execute("INSERT INTO changes VALUES (NULL)")
                    database.executemany(
                        "INSERT INTO classes VALUES (?, ?) "
                        "ON CONFLICT (key) DO UPDATE SET name = excluded.name",
                        class_names.items(),
                    )
                yield database
                database.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise SlotsegError(f"Cannot use the edits in {self.path}: {error}.") from None


def _require_latest_revision(database: sqlite3.Connection, image_key: str, revision: int) -> None:
    query = "SELECT max(id) FROM revisions WHERE image_key = ?"
    if (database.execute(query, (image_key,)).fetchone()[0] or UNEDITED) != revision:
        raise StaleRevisionError


def _decode_objects(text: str) -> dict[int, ObjectInfo]:
    return {object_id: ObjectInfo(*fields) for object_id, *fields in json.loads(text)}
