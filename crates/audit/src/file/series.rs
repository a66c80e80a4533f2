//! An audit file and the files that it was rotated to, such as `audit.jsonl.000000004096`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Enough digits to sort by name, and to differ from another tool's `.1` or `.20270102`.
const SUFFIX_DIGITS: usize = 12;

pub(super) struct FileSeries(PathBuf);

impl FileSeries {
    /// Resolves `path` if it is a symbolic link, so that its target is rotated.
    pub(super) fn new(path: &Path) -> Self {
        let directory = path.parent().unwrap_or(path);
        Self(fs::read_link(path).map_or_else(|_| path.to_owned(), |target| directory.join(target)))
    }

    pub(super) fn get_current_path(&self) -> &Path {
        &self.0
    }

    pub(super) fn get_directory(&self) -> PathBuf {
        self.0.with_file_name(".")
    }

    /// Returns the rotated files with their numbers, oldest first.
    pub(super) fn list_rotated_files(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut rotated = Vec::new();
        for entry in fs::read_dir(self.get_directory())? {
            let name = entry?.file_name();
            rotated.extend(
                self.parse_rotation_number(&name)
                    .map(|number| (number, self.build_rotated_path(number))),
            );
        }
        rotated.sort();
        Ok(rotated)
    }

    /// Renames the current file after `last_record`, and returns all rotated files, oldest first.
    pub(super) fn rename_current_file(&self, last_record: u64) -> io::Result<Vec<PathBuf>> {
        let rotated = self.list_rotated_files()?;
        // Never overwrite a rotated file, even if the chain is broken.
        let next_free_number = rotated.last().map_or(0, |(number, _)| number.saturating_add(1));
        let target = self.build_rotated_path(last_record.max(next_free_number));
        fs::rename(&self.0, &target)?;
        Ok(rotated.into_iter().map(|(_, path)| path).chain([target]).collect())
    }

    fn build_rotated_path(&self, number: u64) -> PathBuf {
        self.0.with_added_extension(format!("{number:0SUFFIX_DIGITS$}"))
    }

    fn parse_rotation_number(&self, name: &OsStr) -> Option<u64> {
        let digits =
            Path::new(name).extension()?.to_str().filter(|text| text.len() == SUFFIX_DIGITS)?;
        let number = digits.parse().ok()?;
        (self.build_rotated_path(number).file_name() == Some(name)).then_some(number)
    }
}
