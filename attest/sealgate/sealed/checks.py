"""The ways in which a sealed model fails to open."""

from sealgate.errors import Check, Kind

_COPY_AGAIN = "Copy the whole sealed folder from the model's owner again."

MANIFEST = Check("model.manifest", Kind.NOT_GENUINE, "The model's manifest is damaged", _COPY_AGAIN)
PATH = Check(
    "model.path",
    Kind.NOT_GENUINE,
    "A path in the sealed model does not name a file of its own inside the folder",
    "Copy the whole sealed folder from the model's owner again, as plain files rather than links.",
)
MISSING_FILE = Check(
    "model.missing-file", Kind.NOT_GENUINE, "A file of the sealed model is missing", _COPY_AGAIN
)
TRUNCATED = Check(
    "model.truncated",
    Kind.NOT_GENUINE,
    "A file of the sealed model is cut short",
    "Wait for the copy to finish, or copy the file again.",
)
SWAPPED_FILE = Check(
    "model.swapped-file", Kind.NOT_GENUINE, "A file of the sealed model is in another's place", _COPY_AGAIN
)
TAMPERED = Check("model.tampered", Kind.NOT_GENUINE, "A file of the sealed model was altered", _COPY_AGAIN)
WRONG_KEY = Check(
    "model.wrong-key",
    Kind.NOT_GENUINE,
    "The key does not open this model",
    "Use the key folder that this copy was sealed with, or seal the model again with the present one.",
)
UNREADABLE = Check(
    "model.unreadable",
    Kind.COULD_NOT_CHECK,
    "A file of the sealed model cannot be read",
    "Check the file's permissions and the disk that holds it.",
)
