//! `docs/reference.md` equals the `-h` output. `UPDATE_REFERENCE=1` regenerates it.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::{env, fs};

use crate::test_directory::{TestDirectory, read_repository_file};

const PAGE: &str = "docs/reference.md";
const INTRODUCTION: &str = "# Commands and flags

This page is generated from `mcpizer -h`; `--help` prints more detail. [The policy](policy.md) has a JSON Schema, which `mcpizer schema` prints.
";

#[derive(Default)]
struct ReferencePage {
    text: String,
    /// Each group of flags, with the first command that has it.
    groups: HashMap<String, String>,
}

impl ReferencePage {
    fn generate() -> Self {
        let mut page = Self { text: INTRODUCTION.into(), ..Self::default() };
        page.append_command_help(&TestDirectory::new(), "mcpizer");
        page
    }

    fn append_command_help(&mut self, test_directory: &TestDirectory, command: &str) {
        let help = test_directory.run_shell(&format!("{command} -h")).stdout;
        let paragraphs = help.trim_end().split("\n\n").map(|paragraph| {
            let heading = paragraph.split_once(":\n").filter(|(_, rest)| rest.contains('\n'));
            let first = self.groups.entry(paragraph.into()).or_insert_with(|| command.into());
            match heading.filter(|_| first != command) {
                Some((heading, _)) => format!("{heading}: as for {first}"),
                None => paragraph.lines().map(str::trim_end).collect::<Vec<_>>().join("\n"),
            }
        });
        let shown = paragraphs.collect::<Vec<_>>().join("\n\n");
        write!(self.text, "\n## {command}\n\n```text\n{shown}\n```\n").unwrap();

        let listing = help.split("\n\n").filter_map(|part| part.strip_prefix("Commands:\n"));
        let names =
            listing.flat_map(str::lines).filter_map(|line| line.get(2..)?.split(' ').next());
        for name in names.filter(|name| !matches!(*name, "" | "help")) {
            self.append_command_help(test_directory, &format!("{command} {name}"));
        }
    }
}

#[test]
fn reference_matches_the_help_output() {
    let page = ReferencePage::generate();
    assert!(page.text.contains("## mcpizer clients add") && page.text.contains("--refresh-grace"));
    if env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(format!("{}/../../{PAGE}", env!("CARGO_MANIFEST_DIR")), &page.text).unwrap();
    }
    assert!(
        read_repository_file(PAGE) == page.text,
        "{PAGE} is out of date; set UPDATE_REFERENCE=1"
    );
}

#[test]
fn help_heading_of_serve_lists_no_argument_of_another_command() {
    let serve_help = TestDirectory::new().run_shell("mcpizer serve -h").stdout;
    let mut checked_count = 0;
    for (paragraph, command) in &ReferencePage::generate().groups {
        let Some((heading, entries)) = paragraph.split_once(":\n") else { continue };
        if matches!(heading, "Arguments" | "Commands" | "Options") {
            continue;
        }
        // A description's continuation lines are indented further than an argument's name.
        let names = (entries.lines())
            .filter(|line| !line.starts_with("       "))
            .filter_map(|line| line.split_whitespace().next());
        for name in names {
            let is_serve_flag = serve_help.split_whitespace().any(|word| word == name);
            assert!(is_serve_flag, "`{command} -h` lists {name} under {heading}");
            checked_count += 1;
        }
    }
    assert!(checked_count > 40, "{checked_count}");
}
