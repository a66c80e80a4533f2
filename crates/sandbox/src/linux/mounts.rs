//! Mount operations, on the descriptor-based API of Linux 5.2.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, StatVfsMountFlags, fstat, statvfs};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount_remount, move_mount, open_tree,
};

/// Creates a detached mount of a new file system.
pub(super) fn create_file_system(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        fsconfig_set_string(&context, *key, *value)?;
    }
    fsconfig_create(&context)?;
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, kind == "proc");
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Creates a detached bind mount of `path` and the mounts under it.
pub(super) fn clone_tree(path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_NO_AUTOMOUNT
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(open_tree(CWD, path, flags)?)
}

/// Attaches `mount` at `path`. If that is a symbolic link, the mount covers the link itself.
pub(super) fn attach_mount(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    attach_mount_at(mount, CWD, path)
}

pub(super) fn attach_mount_at(
    mount: &OwnedFd,
    directory: impl AsFd,
    path: &Path,
) -> io::Result<()> {
    Ok(move_mount(mount, "", directory, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Like [`attach_mount`], but first creates the mount point if it does not exist.
pub(super) fn create_and_attach_mount(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_err() {
        if FileType::from_raw_mode(fstat(mount)?.st_mode).is_dir() {
            fs::create_dir_all(path)?;
        } else {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            File::create_new(path)?;
        }
    }
    attach_mount(mount, path)
}

pub(super) fn is_read_only(path: &Path) -> bool {
    statvfs(path).is_ok_and(|status| status.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Makes the mount at `path` read-only, and also sets `flags`.
pub(super) fn remount_read_only(path: &Path, mut flags: MountFlags) -> io::Result<()> {
    // In a user namespace the kernel refuses to clear these.
    let current = statvfs(path)?.f_flag;
    for (current_flag, flag) in [
        (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
        (StatVfsMountFlags::NODEV, MountFlags::NODEV),
        (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
    ] {
        if current.contains(current_flag) {
            flags |= flag;
        }
    }
    Ok(mount_remount(path, flags | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

pub(super) fn list_mount_points() -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let lines = table.split(|byte| *byte == b'\n');
    Ok(lines
        .filter_map(|line| line.split(|byte| *byte == b' ').nth(4))
        .map(unescape_path)
        .collect())
}

/// `mountinfo` writes a space, a tab, a newline and a backslash as three octal digits.
fn unescape_path(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_owned();
    for (digits, rest) in parts.filter_map(<[u8]>::split_first_chunk::<3>) {
        bytes.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unescape_path_decodes_octal_escapes() {
        assert_eq!(unescape_path(br"/mnt/My\040Disk\134040"), Path::new(r"/mnt/My Disk\040"));
    }
}
