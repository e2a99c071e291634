"""The edit methods by name. They are imported on first use, since they import torch."""

METHODS = {
    "descent": "surgery.editing.methods.descent:DescentMethod",
    "memit": "surgery.editing.methods.closed_form:MemitMethod",
    "rome": "surgery.editing.methods.closed_form:RomeMethod",
}
DEFAULT_CHAT_METHOD, DEFAULT_TEXT_METHOD = "descent", "memit"
# Fits the facts that another method has missed. It writes at the answer too, so it needs nothing of the subject.
REPAIR_METHOD = "descent"
