//! The man page and the completions, read by the programs that they are for.

use std::fs;
use std::process::Command;

use crate::harness::{Host, assert_contains, refuse, succeed, text};

/// The first word of each entry under a heading of `--help`.
fn listed(help: &str, heading: &str) -> Vec<String> {
    let entries =
        help.lines().skip_while(|line| *line != heading).skip(1).take_while(|line| !line.is_empty());
    entries.filter_map(|line| Some(line.split_whitespace().next()?.to_owned())).collect()
}

#[test]
fn the_man_page_has_every_command_every_option_and_the_tree() {
    let host = Host::unmounted();
    let source = host.dir.path().join("forkd.1");
    fs::write(&source, succeed(&mut host.forkd(&["man"]))).unwrap();
    let shown =
        Command::new("groff").args(["-man", "-ww", "-Tascii", "-P-cbou"]).arg(&source).output().unwrap();
    assert!(shown.status.success());
    assert_eq!(text(&shown.stderr), "");
    let page = text(&shown.stdout);

    let commands = listed(&succeed(&mut host.forkd(&["-h"])), "Commands:");
    assert!(commands.iter().any(|command| command == "mount"), "{commands:?}");
    for command in commands.iter().filter(|command| *command != "help") {
        let (_, section) = page.split_once(&format!("\n   forkd {command}\n")).expect(command);
        let section = section.split("\n   forkd ").next().unwrap();
        let options = listed(&succeed(&mut host.forkd(&[command, "-h"])), "Options:");
        for option in options.iter().filter(|option| option.starts_with("--")) {
            assert_contains(section, option);
        }
    }
    for line in include_str!("../../../fs/src/tree/help.txt").lines().skip(2) {
        assert_contains(&page, line);
    }
    assert!(!page.contains("forkd keeper") && !page.contains("--detached"), "{page}");
}

/// Runs `code` in `shell`, which has forkd's script for it in the file `_forkd`.
fn with_completions(shell: &str, code: &str) -> String {
    let host = Host::unmounted();
    let dir = host.dir.path();
    fs::write(dir.join("_forkd"), succeed(&mut host.forkd(&["completions", shell]))).unwrap();
    let mut command = host.command(shell);
    command.env("HOME", dir).env_remove("XDG_CONFIG_HOME").env_remove("XDG_DATA_HOME");
    succeed(command.current_dir(dir).args(["-c", code]))
}

#[test]
fn bash_completes_commands_options_and_values() {
    let code = r#"
        . ./_forkd
        offer() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _forkd forkd "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[*]}"
        }
        offer forkd umo; offer forkd umount --k; offer forkd mount --vmm f; offer forkd keep
        complete -p forkd | grep -o -- '-F _forkd'"#;
    assert_eq!(with_completions("bash", code), "umount\n--keep\nfirecracker\n\n-F _forkd\n");
}

#[test]
fn fish_completes_commands_and_options() {
    let code = "source _forkd; for line in 'forkd umo' 'forkd umount --k'; complete -C $line | cut -f1; end";
    assert_eq!(with_completions("fish", code), "umount\n--keep\n");
}

#[test]
fn zsh_finds_and_parses_its_completions() {
    let code = "fpath=($PWD $fpath); autoload -Uz compinit; compinit -u -D
        zsh -n _forkd && print $_comps[forkd]";
    assert_eq!(with_completions("zsh", code), "_forkd\n");
}

#[test]
fn an_unknown_shell_is_refused_with_the_known_ones() {
    assert_contains(&refuse(&mut Host::unmounted().forkd(&["completions", "csh"])), "bash");
}
