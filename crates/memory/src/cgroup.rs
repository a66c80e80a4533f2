//! The memory limits of the process's cgroup and its ancestors, in cgroup v1 and v2.

use std::path::{Path, PathBuf};

use crate::{LimitSource, MemoryLimit, parse_field};

/// Cgroup v1 reports a value just below 2^63 if there is no limit.
const MIN_UNLIMITED_BYTES: u64 = 1 << 62;

/// The names that differ between the two versions.
struct CgroupVersion {
    /// The controller in `/proc/self/cgroup`, where v2 has an empty list.
    controller: &'static str,
    file_system: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The fields of `memory.stat` for memory that the kernel reclaims before it kills a process.
    reclaimable_fields: &'static [&'static str],
}

const VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: "memory",
        file_system: "cgroup",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        reclaimable_fields: &["total_active_file", "total_inactive_file"],
    },
    CgroupVersion {
        controller: "",
        file_system: "cgroup2",
        limit_file: "memory.max",
        usage_file: "memory.current",
        reclaimable_fields: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

pub(crate) fn read_limits(read_file: impl Fn(&Path) -> Option<String>) -> Vec<MemoryLimit> {
    let [memberships, mounts] = ["/proc/self/cgroup", "/proc/self/mountinfo"]
        .map(|path| read_file(Path::new(path)).unwrap_or_default());
    let mut limits = Vec::new();
    for version in &VERSIONS {
        let directories = version.list_directories(&memberships, &mounts).unwrap_or_default();
        limits.extend(directories.iter().filter_map(|path| version.read_limit(path, &read_file)));
    }
    limits
}

impl CgroupVersion {
    /// Returns the directories of the process's cgroup and of its ancestors that are mounted.
    fn list_directories(&self, memberships: &str, mounts: &str) -> Option<Vec<PathBuf>> {
        let has_controller = |list: &str| list.split(',').any(|name| name == self.controller);
        let cgroup = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has_controller(controllers).then(|| Path::new(path))
        })?;
        mounts.lines().find_map(|line| {
            let (mount, superblock) = line.split_once(" - ")?;
            let (file_system, options) = superblock.split_once(' ')?;
            let options = options.rsplit(' ').next()?;
            if file_system != self.file_system
                || !(self.controller.is_empty() || has_controller(options))
            {
                return None;
            }
            let mut fields = mount.split(' ').skip(3);
            let (root, mount_point) = (fields.next()?, Path::new(fields.next()?));
            let relative_path = cgroup.strip_prefix(root).ok()?;
            Some(relative_path.ancestors().map(|path| mount_point.join(path)).collect())
        })
    }

    fn read_limit(
        &self,
        directory: &Path,
        read_file: impl Fn(&Path) -> Option<String>,
    ) -> Option<MemoryLimit> {
        let read_number = |name| read_file(&directory.join(name))?.trim().parse::<u64>().ok();
        let limit_bytes =
            read_number(self.limit_file).filter(|limit| *limit < MIN_UNLIMITED_BYTES)?;
        let statistics = read_file(&directory.join("memory.stat")).unwrap_or_default();
        let reclaimable_bytes =
            self.reclaimable_fields.iter().filter_map(|name| parse_field(&statistics, name)).sum();
        let used_bytes =
            read_number(self.usage_file).unwrap_or_default().saturating_sub(reclaimable_bytes);
        Some(MemoryLimit::from_usage(LimitSource::Cgroup, limit_bytes, used_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each limit with its available bytes, in a file system that has only `files`.
    fn read_mock_limits(files: &[(&str, &str)]) -> Vec<(u64, u64)> {
        let limits = read_limits(|path| {
            let (_, content) = files.iter().find(|(name, _)| Path::new(name) == path)?;
            Some((*content).to_owned())
        });
        limits.iter().map(|limit| (limit.limit_bytes, limit.available_bytes)).collect()
    }

    #[test]
    fn v2_limit_of_an_ancestor_applies_and_the_page_cache_is_available() {
        let limits = read_mock_limits(&[
            ("/proc/self/cgroup", "0::/pod/gateway\n"),
            ("/proc/self/mountinfo", "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            ("/cg/pod/gateway/memory.max", "max\n"),
            ("/cg/pod/memory.max", "1000\n"),
            ("/cg/pod/memory.current", "700\n"),
            ("/cg/pod/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ]);
        assert_eq!(limits, [(1000, 600)]);
    }

    #[test]
    fn v1_limit_is_found_where_a_container_mounts_its_own_cgroup() {
        let mounts = "37 36 0:33 /docker/a /cg/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 /docker/a /cg/memory rw - cgroup cgroup rw,memory\n";
        let limits = read_mock_limits(&[
            ("/proc/self/cgroup", "4:memory:/docker/a/child\n1:cpu:/docker/a\n0::/\n"),
            ("/proc/self/mountinfo", mounts),
            ("/cg/memory/child/memory.limit_in_bytes", "9223372036854771712\n"),
            ("/cg/memory/memory.limit_in_bytes", "1000\n"),
            ("/cg/memory/memory.usage_in_bytes", "700\n"),
            ("/cg/memory/memory.stat", "inactive_file 5\ntotal_inactive_file 200\n"),
        ]);
        assert_eq!(limits, [(1000, 500)]);
    }

    #[test]
    fn system_without_cgroups_has_no_limit() {
        assert_eq!(read_mock_limits(&[]), []);
    }
}
