//! Scripts and their `#!` lines.
//!
//! The agent reads the line itself, so that an error can name the interpreter that is missing.

use super::{Refusal, shown};
use crate::console::Step;
use crate::private::PrivateFile;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A script on disk, and the command that runs it.
pub struct Script {
    pub command: Vec<Vec<u8>>,
    pub file: PrivateFile,
}

impl Script {
    pub fn store(text: &[u8], uid: u32) -> Result<Self, Refusal> {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let mut command = interpreter(text)?;
        let file = PrivateFile::write("script", text, uid).step("store the script")?;
        command.push(file.path().into());
        Ok(Self { command, file })
    }
}

/// As in the kernel, all that follows the program's name is a single argument.
fn interpreter(text: &[u8]) -> Result<Vec<Vec<u8>>, Refusal> {
    let line =
        text.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next()).unwrap_or(b"");
    if line.ends_with(b"\r") {
        let message = format!(
            "cannot run {}: the #! line ends with a carriage return; give the script Unix line endings",
            shown(line.trim_ascii_start())
        );
        return Err(Refusal { status: Refusal::NOT_FOUND, message });
    }
    Ok(match line.trim_ascii() {
        b"" => vec![b"/bin/sh".into()],
        line => line.splitn(2, u8::is_ascii_whitespace).map(|word| word.trim_ascii().into()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_chooses_the_interpreter() {
        let cases: [(&str, &[&str]); 4] = [
            ("echo\n#!/bin/x", &["/bin/sh"]),
            ("#!\necho", &["/bin/sh"]),
            ("#! /bin/bash ", &["/bin/bash"]),
            ("#!/usr/bin/env \t-S awk -f\nBEGIN {}", &["/usr/bin/env", "-S awk -f"]),
        ];
        for (text, expected) in cases {
            let expected: Vec<_> = expected.iter().map(|word| word.as_bytes()).collect();
            assert_eq!(interpreter(text.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn a_carriage_return_is_pointed_out() {
        let refusal = interpreter(b"#!/bin/sh\r\necho\r\n").unwrap_err();
        assert_eq!(refusal.status, 127);
        assert!(refusal.message.contains("/bin/sh\\r"), "{}", refusal.message);
    }
}
