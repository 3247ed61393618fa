"""Read the members of an untrusted zip file, such as an .npz or .pt file."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from opscope.formats.binary_io import ByteBuffer, read_bytes

_ALWAYS_ALLOWED_UNPACKED_BYTES = 1 << 30
_MAX_COMPRESSION_RATIO = 100
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ZipMember(NamedTuple):
    path: Path
    info: zipfile.ZipInfo

    def read_zip_member_bytes(self) -> ByteBuffer:
        """Return the member's uncompressed data, memory-mapped if it is large and stored uncompressed. Raises
        ValueError.
        """
        info = self.info
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is encrypted, or compressed by another method than deflate")
        magic, *lengths = _LOCAL_HEADER.unpack(read_bytes(self.path, info.header_offset, _LOCAL_HEADER.size))
        if magic != b"PK\3\4":
            raise ValueError("its zip directory is damaged")
        data = read_bytes(self.path, info.header_offset + _LOCAL_HEADER.size + sum(lengths), info.compress_size)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, info.file_size + 1)
            except zlib.error as error:
                raise ValueError("its compressed data is damaged") from error
        # PyTorch has an option to write a checksum of zero.
        if len(data) != info.file_size or info.CRC not in (0, zlib.crc32(data)):
            raise ValueError("its data fails its checksum")
        return data


def list_zip_members(path: Path) -> list[ZipMember]:
    """Return the members of the zip file `path` in file order. Raises ValueError if it is invalid or a likely zip
    bomb.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
    except (zipfile.BadZipFile, NotImplementedError, OverflowError) as error:
        raise ValueError(f"it is not a complete zip file ({error})") from error
    archive_bytes, unpacked_bytes = path.stat().st_size, sum(info.file_size for info in infos)
    if unpacked_bytes > max(_ALWAYS_ALLOWED_UNPACKED_BYTES, _MAX_COMPRESSION_RATIO * archive_bytes):
        raise ValueError(
            f"its {archive_bytes:,} bytes claim to unpack to {unpacked_bytes:,}, which is over 1 GiB and over "
            f"{_MAX_COMPRESSION_RATIO} times "
            "as many. If that is right, unpack it first"
        )
    return [ZipMember(path, info) for info in infos]
