use forkd_wire::files::{Change, NewFile, NewTime, Stat, Time};
use nix::unistd::{getgid, getuid};

use super::*;
use crate::users::Users;

struct Fixture {
    directory: tempfile::TempDir,
    files: Files,
}

impl Fixture {
    fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), files: Files::default() }
    }

    fn path(&self, name: &str) -> ByteBuf {
        ByteBuf::from(self.directory.path().join(name).into_os_string().into_vec())
    }

    fn ask(&mut self, request: FileRequest) -> Result<Reply, i32> {
        let me = format!("{}:{}", getuid(), getgid());
        let mut owners = Owners { users: &mut Users::new(self.directory.path()), default: Some(&me) };
        self.files.answer(request, &mut owners, &mut [0; 1 << 16]).map_err(|error| failure(&error).errno)
    }

    fn stat(&mut self, request: FileRequest) -> Result<Stat, i32> {
        match self.ask(request)? {
            Reply::File(FileReply::Stat(stat)) => Ok(stat),
            other => panic!("{other:?} is not a Stat"),
        }
    }

    /// As handle 1.
    fn open(&mut self, name: &str, flags: i32, mode: Option<u32>) -> Result<Stat, i32> {
        let create = mode.map(|mode| NewFile { mode, user: None });
        self.stat(FileRequest::Open { handle: 1, path: self.path(name), flags, create })
    }

    fn read(&mut self) -> Vec<u8> {
        match self.ask(FileRequest::Read { handle: 1, offset: 0, len: u32::MAX }) {
            Ok(Reply::File(FileReply::Bytes(bytes))) => bytes.into_vec(),
            other => panic!("{other:?} is not Bytes"),
        }
    }
}

#[test]
fn creating_an_existing_file_keeps_its_mode_and_contents() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.open("f", libc::O_WRONLY, Some(0o4700)).unwrap().mode, libc::S_IFREG | 0o4700);
    fixture.ask(FileRequest::Write { handle: 1, offset: 1, bytes: ByteBuf::from("ab") }).unwrap();
    assert_eq!(fixture.open("f", libc::O_RDWR, Some(0o400)).unwrap().mode & 0o777, 0o700);
    assert_eq!(fixture.read(), b"\0ab");
    assert_eq!(fixture.open("f", libc::O_RDWR | libc::O_EXCL, Some(0o600)), Err(libc::EEXIST));
    assert_eq!(fixture.ask(FileRequest::Close { handle: 1 }), Err(libc::ESTALE));
}

#[test]
fn fifos_and_links_are_not_opened() {
    let mut fixture = Fixture::new();
    let new = NewFile { mode: libc::S_IFIFO | 0o600, user: None };
    fixture.stat(FileRequest::Make { path: fixture.path("fifo"), new, device: 0 }).unwrap();
    assert_eq!(fixture.open("fifo", libc::O_RDONLY, None), Err(libc::ENXIO));
    let link =
        FileRequest::Symlink { path: fixture.path("link"), target: fixture.path("absent"), user: None };
    fixture.stat(link).unwrap();
    assert_eq!(fixture.open("link", libc::O_WRONLY, Some(0o600)), Err(libc::ELOOP));
    assert!(!fixture.directory.path().join("absent").exists());
}

#[test]
fn a_new_size_does_not_undo_a_new_time() {
    let mut fixture = Fixture::new();
    fixture.open("f", libc::O_WRONLY, Some(0o600)).unwrap();
    let time = Time { seconds: 1000, nanos: 5 };
    let change =
        Change { size: Some(9), mode: Some(0o640), mtime: Some(NewTime::At(time)), ..Change::default() };
    let stat = fixture.stat(FileRequest::Change { target: Target::Path(fixture.path("f")), change }).unwrap();
    assert_eq!((stat.size, stat.mode & 0o777, stat.mtime), (9, 0o640, time));
}

#[test]
fn a_file_that_claims_to_be_empty_is_read_past_its_first_page() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.open("/proc/self/smaps", libc::O_RDONLY, None).unwrap().size, 0);
    assert!(fixture.read().len() > 8192);
}

#[test]
fn a_large_directory_comes_whole_in_batches() {
    let mut fixture = Fixture::new();
    let names: Vec<_> = (0..1200).map(|number| format!("{number:0255}")).collect();
    for name in &names {
        fs::write(fixture.directory.path().join(name), "").unwrap();
    }
    fixture.open(".", libc::O_RDONLY, None).unwrap();
    let mut listed = Vec::new();
    while let Ok(Reply::File(FileReply::Entries { entries, more })) =
        fixture.ask(FileRequest::List { handle: 1 })
    {
        assert!(entries.len() * (256 + 2 * size_of::<Stat>()) <= forkd_wire::MAX_CHUNK);
        listed.extend(entries.into_iter().map(|entry| String::from_utf8(entry.name.into_vec()).unwrap()));
        if !more {
            break;
        }
    }
    listed.sort();
    assert_eq!(listed, names);
}
