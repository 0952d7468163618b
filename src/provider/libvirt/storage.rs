//! This installation's storage pool: a folder on the host that holds nothing else.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use parking_lot::{Mutex, RwLock};
use quick_xml::escape::escape;
use virt::connect::Connect;
use virt::storage_pool::StoragePool;
use virt::storage_vol::StorageVol;
use virt::stream::Stream;
use virt::sys;

use super::channel::send_all;
use super::connection::{absent_is_fine, plainly};
use super::domain::Disk;
use crate::progress::Progress;
use crate::provider::Context;

/// The largest message that every libvirt takes.
const PIECE: usize = 256_000;

const MAX_DOWNLOAD: u64 = 4 << 20;

pub struct Storage {
    name: String,
    folder: PathBuf,
    opening: Mutex<()>,
    uploading: Mutex<()>,
    /// libvirt refuses to refresh a pool while a volume is being made.
    changing: RwLock<()>,
    /// Likewise. Apart, so that no clone waits behind a refresh that waits for a long copy.
    copying: RwLock<()>,
}

pub struct Pool<'a> {
    storage: &'a Storage,
    connect: Connect,
    pool: StoragePool,
}

/// Volumes can't be renamed, so an empty one says that an upload is whole.
pub fn mark(volume: &str) -> String {
    format!("{volume}.whole")
}

/// A volume's path on the host, ready for XML.
pub fn path_xml(folder: &Path, volume: &str) -> String {
    escape(folder.join(volume).to_string_lossy()).into()
}

fn volume_xml(name: &str, size: u64, format: &str, owner: Option<(u32, u32)>, more: &str) -> String {
    let owner = owner.map(|(uid, gid)| format!("<owner>{uid}</owner><group>{gid}</group>")).unwrap_or_default();
    format!(
        "<volume><name>{name}</name><capacity>{size}</capacity><allocation>0</allocation>
         <target><format type='{format}'/><permissions><mode>0600</mode>{owner}</permissions></target>{more}</volume>"
    )
}

impl Storage {
    pub fn new(context: &Context, uri: &str) -> Storage {
        let default = match reqwest::Url::parse(uri) {
            Ok(uri) if uri.path() == "/session" && uri.host().is_none() => &context.folder,
            Ok(uri) if uri.path() == "/session" => Path::new("/var/tmp"),
            // Where QEMU's user, AppArmor and SELinux all expect disks.
            _ => Path::new("/var/lib/libvirt/images"),
        };
        let folder = context.settings.storage.as_deref().unwrap_or(default).join(&context.prefix);
        Storage {
            name: context.prefix.clone(),
            folder,
            opening: Mutex::default(),
            uploading: Mutex::default(),
            changing: RwLock::default(),
            copying: RwLock::default(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The pool is transient, so that nothing of ours stays in libvirt's own configuration.
    pub fn open(&self, connect: &Connect) -> Result<Pool<'_>> {
        let _alone = self.opening.lock();
        let pool = match absent_is_fine(connect.lookup_storage_pool_by_name(&self.name))? {
            Some(pool) => pool,
            None => {
                let target = format!(
                    "<path>{}</path><permissions><mode>0755</mode></permissions>",
                    escape(self.folder.to_string_lossy())
                );
                let xml = format!("<pool type='dir'><name>{}</name><target>{target}</target></pool>", self.name);
                let created =
                    connect.create_storage_pool_xml(&xml, sys::VIR_STORAGE_POOL_CREATE_WITH_BUILD).map_err(plainly);
                created.with_context(|| {
                    format!(
                        "cannot keep disks in {}; the provider's `storage` setting names another folder",
                        self.folder.display()
                    )
                })?
            }
        };
        Ok(Pool { storage: self, connect: connect.clone(), pool })
    }
}

impl Pool<'_> {
    fn find(&self, name: &str) -> Result<Option<StorageVol>> {
        absent_is_fine(self.pool.lookup_storage_vol_by_name(name))
    }

    fn create(&self, name: &str, size: u64, format: &str, owner: Option<(u32, u32)>, more: &str) -> Result<StorageVol> {
        let xml = volume_xml(name, size, format, owner, more);
        let _shared = self.storage.changing.read();
        StorageVol::create_xml(&self.pool, &xml, 0)
            .map_err(plainly)
            .with_context(|| format!("cannot create the volume {name}"))
    }

    pub fn create_empty(&self, name: &str, size: u64, owner: Option<(u32, u32)>) -> Result<StorageVol> {
        self.create(name, size, "raw", owner, "")
    }

    /// Byte for byte, and sparse. libvirt does it, as only QEMU's user may read the file.
    pub fn copy(&self, from: &str, name: &str, size: u64, owner: Option<(u32, u32)>) -> Result<()> {
        let _shared = self.storage.copying.read();
        let source = self.find(from)?.with_context(|| format!("there is no volume {from}"))?;
        // libvirt guesses the format from bytes that a guest wrote, and would follow a qcow2's link to any file.
        let xml = source.xml_desc(0)?;
        let is_raw = xml.contains("<format type='raw'/>") && !xml.contains("<backingStore");
        ensure!(is_raw && source.info()?.capacity == size, "the volume {from} is damaged");
        let copied = StorageVol::create_xml_from(&self.pool, &volume_xml(name, size, "raw", owner, ""), &source, 0);
        copied.map(drop).map_err(plainly).with_context(|| format!("cannot copy the volume {from}"))
    }

    pub fn create_overlay(&self, disk: &Disk, base: &Disk) -> Result<()> {
        let path = path_xml(&self.storage.folder, &base.volume);
        let backing =
            format!("<backingStore><path>{path}</path><format type='{}'/></backingStore>", base.format.word());
        self.create(&disk.volume, disk.size, disk.format.word(), None, &backing).map(drop)
    }

    pub fn upload(&self, name: &str, size: u64, mut content: impl Read, progress: &Progress) -> Result<()> {
        let volume = self.create_empty(name, size, None)?;
        let stream = Stream::new(&self.connect, 0)?;
        let mut send = || {
            volume.upload(&stream, 0, size, 0).map_err(plainly)?;
            let (mut piece, mut sent) = (vec![0; PIECE], 0);
            while let read @ 1.. = content.read(&mut piece)? {
                send_all(&stream, &piece[..read])?;
                sent += read as u64;
                progress.doing(format_args!("copying the image to libvirt: {}%", 100 * sent / size.max(1)));
            }
            anyhow::Ok(())
        };
        let sent = send().inspect_err(|_| _ = stream.clone().abort()).and_then(|()| stream.finish().map_err(plainly));
        sent.with_context(|| format!("cannot copy {name} to the host"))
    }

    /// For content-addressed names.
    pub fn upload_once(&self, name: &str, size: u64, content: impl Read, progress: &Progress) -> Result<()> {
        let _alone = self.storage.uploading.lock();
        if self.find(name)?.is_none() || self.find(&mark(name))?.is_none() {
            self.delete(&mark(name))?;
            self.delete(name)?;
            self.upload(name, size, content, progress)?;
            self.create_empty(&mark(name), 0, None)?;
        }
        Ok(())
    }

    /// A volume's last few megabytes.
    pub fn download(&self, name: &str) -> Result<Vec<u8>> {
        let stream = Stream::new(&self.connect, 0)?;
        let volume = self.find(name)?.with_context(|| format!("there is no volume {name}"))?;
        volume.download(&stream, volume.info()?.capacity.saturating_sub(MAX_DOWNLOAD), MAX_DOWNLOAD, 0)?;
        let (mut content, mut piece) = (Vec::new(), vec![0; PIECE]);
        while let read @ 1.. = stream.recv(&mut piece)? {
            content.extend_from_slice(&piece[..read as usize]);
        }
        stream.finish()?;
        Ok(content)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        self.find(name)?.map_or(Ok(0), |volume| Ok(volume.info()?.allocation))
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        let Some(volume) = self.find(name)? else { return Ok(()) };
        absent_is_fine(volume.delete(0)).map(drop).with_context(|| format!("cannot delete the volume {name}"))
    }

    pub fn list(&self) -> Result<Vec<String>> {
        let _alone = (self.storage.copying.write(), self.storage.changing.write());
        self.pool.refresh(0).map_err(plainly)?;
        self.pool.list_all_volumes(0)?.iter().map(|volume| Ok(volume.name()?)).collect()
    }

    /// Removes the folder, which must be empty.
    pub fn remove(self) -> Result<()> {
        // Only a defined pool can be deleted, and only when it is stopped.
        let defined = self.connect.define_storage_pool_xml(&self.pool.xml_desc(0)?, 0)?;
        defined.destroy()?;
        let deleted = defined.delete(0).map_err(plainly);
        defined.undefine()?;
        deleted
    }
}
