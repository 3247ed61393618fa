"""Build protobuf message classes with only the fields that a reader needs. The library skips all other fields."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from opscope.errors import DumpError

_FieldDescriptor = descriptor_pb2.FieldDescriptorProto


def build_protobuf_message_classes(syntax: str, **schemas: str) -> dict[str, Any]:
    """Return a message class for each of `schemas`, by name.

    A schema lists fields as `number name type`, as in `"1 name string, 2 nodes Node*"`. A star marks a repeated field.
    """
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax=syntax)
    for message_name, schema in schemas.items():
        fields = file_descriptor.message_type.add(name=message_name).field
        for field_number, name, declared_type in map(str.split, schema.split(",")):
            type_name = declared_type.rstrip("*")
            type_arguments = (
                {"type_name": f".{type_name}"}
                if type_name in schemas
                else {"type": getattr(_FieldDescriptor, f"TYPE_{type_name.upper()}")}
            )
            label = _FieldDescriptor.LABEL_OPTIONAL if type_name == declared_type else _FieldDescriptor.LABEL_REPEATED
            fields.add(name=name, number=int(field_number), label=label, **type_arguments)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schemas}


def parse_protobuf_message(message_class: Any, data: bytes, source_name: object) -> Any:
    """Parse `data` as `message_class`. Raises a DumpError that names `source_name` if it is invalid."""
    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise DumpError(
            f"{source_name} is damaged: it contains no valid {message_class.DESCRIPTOR.name} message"
        ) from error
