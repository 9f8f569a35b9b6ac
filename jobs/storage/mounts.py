"""Tells a network file system from a local disk."""

import os
from pathlib import Path

import psutil

# By the name in the table of mounts, without any "fuse.". Containers and virtual machines see a local disk of their
# host as 9p or virtiofs, so those are not listed.
_NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "davfs", "sshfs"),
    *("lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs", "wekafs", "pvfs2", "daos", "quobyte"),
    *("gfs2", "ocfs2", "mfs", "juicefs", "s3fs", "gcsfuse", "blobfuse2", "rclone", "mountpoint-s3"),
}


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds the path, or would hold it, if that is a network's. It follows links."""
    real = Path(os.path.realpath(path))
    above = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not above:
        return None
    # Of several mounts in one place, such as autofs and then NFS, the last one shows.
    kind = max(reversed(above), key=lambda mount: len(mount.mountpoint)).fstype.removeprefix("fuse.")
    return kind if kind in _NETWORK else None
