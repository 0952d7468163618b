//! An SFTP server on standard input and output. It is a process of its own with one client, so it
//! has its user's rights, and may block on files.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{self as unix, DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use russh_sftp::extensions::{HARDLINK, HardlinkExtension, LIMITS, LimitsExtension};
use russh_sftp::protocol::{
    self, Attrs, Data, ExtendedReply, FileAttributes, Handle, Name, OpenFlags, Packet, SftpHandle, Status, StatusCode,
    Version,
};
use russh_sftp::server::{Config, Handler, StatusReply};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

const POSIX_RENAME: &str = "posix-rename@openssh.com";
/// OpenSSH's own limit.
const MAX_PACKET: u32 = 256 << 10;
const MAX_DATA: u32 = MAX_PACKET - 1024;
/// So many of the longest names still fit a packet.
const NAMES_AT_ONCE: usize = 100;

pub async fn serve() -> io::Result<()> {
    let from = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let to = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let (_serving, served) = oneshot::channel();
    let server = Server { files: HashMap::new(), folders: HashMap::new(), opened: 0, _serving };
    let config = Config { max_client_packet_len: MAX_PACKET };
    russh_sftp::server::run_with_config(tokio::io::join(from, to), server, config).await;
    // The library serves in a task, and shows its end only by dropping the server.
    _ = served.await;
    Ok(())
}

struct Server {
    files: HashMap<SftpHandle, File>,
    folders: HashMap<SftpHandle, fs::ReadDir>,
    opened: u64,
    _serving: oneshot::Sender<()>,
}

struct Refusal(StatusReply);

type Reply<T> = Result<T, Refusal>;

impl<E: Into<io::Error>> From<E> for Refusal {
    fn from(error: E) -> Refusal {
        let error = error.into();
        let code = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => StatusCode::NoSuchFile,
            io::ErrorKind::PermissionDenied => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        };
        Refusal(code.with_message(error.to_string()))
    }
}

impl From<Refusal> for StatusReply {
    fn from(refusal: Refusal) -> StatusReply {
        refusal.0
    }
}

impl Server {
    fn new_handle(&mut self) -> SftpHandle {
        self.opened += 1;
        self.opened.to_string().into()
    }

    fn file(&self, handle: &SftpHandle) -> io::Result<&File> {
        Ok(self.files.get(handle).ok_or(rustix::io::Errno::BADF)?)
    }
}

impl Handler for Server {
    type Error = Refusal;

    fn unimplemented(&self) -> Refusal {
        Refusal(StatusCode::OpUnsupported.into())
    }

    async fn init(&mut self, _: u32, _: HashMap<String, String>) -> Reply<Version> {
        let extensions = [LIMITS, HARDLINK, POSIX_RENAME].map(|name| (name.into(), "1".into())).into();
        Ok(Version { extensions, ..Version::new() })
    }

    async fn open(&mut self, id: u32, path: String, wanted: OpenFlags, attrs: FileAttributes) -> Reply<Handle> {
        let mut flags = match (wanted.contains(OpenFlags::READ), wanted.contains(OpenFlags::WRITE)) {
            (true, true) => OFlags::RDWR,
            (false, true) => OFlags::WRONLY,
            (_, false) => OFlags::RDONLY,
        };
        flags.set(OFlags::APPEND, wanted.contains(OpenFlags::APPEND));
        flags.set(OFlags::CREATE, wanted.contains(OpenFlags::CREATE));
        flags.set(OFlags::TRUNC, wanted.contains(OpenFlags::TRUNCATE));
        flags.set(OFlags::EXCL, wanted.contains(OpenFlags::EXCLUDE));
        let file = rustix::fs::open(exact(&path)?, flags, Mode::from_raw_mode(attrs.permissions.unwrap_or(0o666)))?;
        let handle = self.new_handle();
        self.files.insert(handle.clone(), file.into());
        Ok(Handle { id, handle })
    }

    async fn close(&mut self, id: u32, handle: SftpHandle) -> Reply<Status> {
        let closed = self.files.remove(&handle).is_some() || self.folders.remove(&handle).is_some();
        done(id, if closed { Ok(()) } else { Err(rustix::io::Errno::BADF.into()) })
    }

    async fn read(&mut self, id: u32, handle: SftpHandle, offset: u64, length: u32) -> Reply<Data> {
        let mut data = vec![0; length.min(MAX_DATA) as usize];
        let read = self.file(&handle)?.read_at(&mut data, offset)?;
        data.truncate(read);
        if read == 0 && length > 0 { Err(Refusal(StatusCode::Eof.into())) } else { Ok(Data { id, data }) }
    }

    async fn write(&mut self, id: u32, handle: SftpHandle, offset: u64, data: Vec<u8>) -> Reply<Status> {
        done(id, self.file(&handle)?.write_all_at(&data, offset))
    }

    async fn stat(&mut self, id: u32, path: String) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::metadata(path)?) })
    }

    async fn lstat(&mut self, id: u32, path: String) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::symlink_metadata(path)?) })
    }

    async fn fstat(&mut self, id: u32, handle: SftpHandle) -> Reply<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.file(&handle)?.metadata()?) })
    }

    async fn setstat(&mut self, id: u32, path: String, attrs: FileAttributes) -> Reply<Status> {
        if let Some(size) = attrs.size {
            File::options().write(true).open(&path)?.set_len(size)?;
        }
        if attrs.uid.is_some() {
            unix::chown(&path, attrs.uid, attrs.gid)?;
        }
        if let Some(mode) = attrs.permissions {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        if let Some(times) = times(&attrs) {
            rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        done(id, Ok(()))
    }

    async fn fsetstat(&mut self, id: u32, handle: SftpHandle, attrs: FileAttributes) -> Reply<Status> {
        let file = self.file(&handle)?;
        if let Some(size) = attrs.size {
            file.set_len(size)?;
        }
        if attrs.uid.is_some() {
            unix::fchown(file, attrs.uid, attrs.gid)?;
        }
        if let Some(mode) = attrs.permissions {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        if let Some(times) = times(&attrs) {
            rustix::fs::futimens(file, &times)?;
        }
        done(id, Ok(()))
    }

    async fn opendir(&mut self, id: u32, path: String) -> Reply<Handle> {
        let (entries, handle) = (fs::read_dir(path)?, self.new_handle());
        self.folders.insert(handle.clone(), entries);
        Ok(Handle { id, handle })
    }

    async fn readdir(&mut self, id: u32, handle: SftpHandle) -> Reply<Name> {
        let entries = self.folders.get_mut(&handle).ok_or(rustix::io::Errno::BADF)?;
        let describe = |entry: fs::DirEntry| {
            Ok(protocol::File::new(entry.file_name().to_string_lossy(), attributes(&entry.metadata()?)))
        };
        let files = entries
            .map(|entry| entry.and_then(describe))
            .filter(|file| !file.as_ref().is_err_and(|removed| removed.kind() == io::ErrorKind::NotFound))
            .take(NAMES_AT_ONCE)
            .collect::<io::Result<Vec<_>>>()?;
        if files.is_empty() { Err(Refusal(StatusCode::Eof.into())) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> Reply<Status> {
        done(id, fs::remove_file(path))
    }

    async fn mkdir(&mut self, id: u32, path: String, attrs: FileAttributes) -> Reply<Status> {
        done(id, fs::DirBuilder::new().mode(attrs.permissions.unwrap_or(0o777)).create(exact(&path)?))
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Reply<Status> {
        done(id, fs::remove_dir(path))
    }

    async fn realpath(&mut self, id: u32, path: String) -> Reply<Name> {
        let path = Path::new(".").join(path);
        let real = fs::canonicalize(&path).or_else(|error| match (path.parent(), path.file_name()) {
            // `scp -r` asks about the folder that it is going to make.
            (Some(parent), Some(new)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(fs::canonicalize(parent)?.join(new))
            }
            _ => Err(error),
        });
        Ok(name(id, real?))
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Reply<Status> {
        // Unlike the extension, the protocol's own rename replaces nothing.
        if fs::symlink_metadata(&to).is_ok() {
            return Err(rustix::io::Errno::EXIST.into());
        }
        done(id, fs::rename(from, exact(&to)?))
    }

    async fn readlink(&mut self, id: u32, path: String) -> Reply<Name> {
        Ok(name(id, fs::read_link(path)?))
    }

    // OpenSSH sends these two in the opposite order to the specification, and other clients follow it.
    async fn symlink(&mut self, id: u32, target: String, link: String) -> Reply<Status> {
        done(id, unix::symlink(exact(&target)?, exact(&link)?))
    }

    async fn extended(&mut self, id: u32, request: String, data: Vec<u8>) -> Reply<Packet> {
        match request.as_str() {
            LIMITS => {
                let limits = LimitsExtension {
                    max_packet_len: MAX_PACKET.into(),
                    max_read_len: MAX_DATA.into(),
                    max_write_len: MAX_DATA.into(),
                    max_open_handles: 0,
                };
                let data = russh_sftp::ser::to_bytes(&limits).map_err(io::Error::other)?.into();
                Ok(ExtendedReply { id, data }.into())
            }
            HARDLINK | POSIX_RENAME => {
                let HardlinkExtension { oldpath, newpath } =
                    russh_sftp::de::from_bytes(&mut data.into()).map_err(io::Error::other)?;
                let new = exact(&newpath)?;
                let outcome = if request == HARDLINK { fs::hard_link(oldpath, new) } else { fs::rename(oldpath, new) };
                done(id, outcome).map(Packet::from)
            }
            _ => Err(self.unimplemented()),
        }
    }
}

/// The library replaces what is not UTF-8, and no file may get another name than was asked for.
fn exact(path: &str) -> io::Result<&str> {
    match path.contains(char::REPLACEMENT_CHARACTER) {
        true => Err(io::Error::other("the name is not UTF-8; copy it with rsync or tar")),
        false => Ok(path),
    }
}

fn done(id: u32, outcome: io::Result<()>) -> Reply<Status> {
    outcome?;
    Ok(Status { id, status_code: StatusCode::Ok, error_message: String::new(), language_tag: String::new() })
}

fn name(id: u32, path: PathBuf) -> Name {
    Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] }
}

/// The library's own conversion turns devices and sockets into other types.
fn attributes(metadata: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(metadata.mode()), ..metadata.into() }
}

fn times(attrs: &FileAttributes) -> Option<Timestamps> {
    let time = |seconds: u32| Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
    Some(Timestamps { last_access: time(attrs.atime?), last_modification: time(attrs.mtime?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only decoded: answering them would write files here.
    #[test]
    fn fuzz_sftp_packets() {
        let samples: [&[u8]; 4] = [
            b"\x01\0\0\0\x03\0\0\0\x01a\0\0\0\x011",
            b"\x03\0\0\0\x01\0\0\0\x02/a\0\0\0\x1a\0\0\0\x0d\0\0\0\0\0\0\0\x09\0\0\x01\xa4\0\0\0\x01\0\0\0\x02",
            b"\x06\0\0\0\x02\0\0\0\x011\0\0\0\0\0\0\0\0\0\0\0\x03abc",
            b"\xc8\0\0\0\x03\0\0\0\x14hardlink@openssh.com\0\0\0\x01a\0\0\0\x01b",
        ];
        crate::fuzz::check(&samples, |bytes| match Packet::try_from(&mut bytes::Bytes::copy_from_slice(bytes)) {
            Ok(Packet::Extended(request)) => {
                russh_sftp::de::from_bytes::<HardlinkExtension>(&mut request.data.into()).is_ok()
            }
            other => other.is_ok(),
        });
    }
}
