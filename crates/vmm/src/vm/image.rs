//! Runs a container image.

use std::ffi::OsString;

use tallyvm_bundle::Overlay;
use tallyvm_bundle::image::Image;

use crate::client::Command;
use crate::config::{ConfigBuilder, Drive};
use crate::error::{Result, invalid};

impl ConfigBuilder {
    /// Makes a container image the guest's root. The guest's changes stay in its memory.
    ///
    /// Commands get the image's environment, user and working directory, and run the image's own
    /// programs, so [`program`](Self::program) has no effect. The image is the read-only drive
    /// `image`, and so the machine can take snapshots.
    ///
    /// ```no_run
    /// use tallyvm::{Command, Config, Vm, image};
    ///
    /// let image = image::Cache::new("/var/cache/images").get("app.tar".as_ref(), &mut |_| ())?;
    /// let vm = Vm::builder(&Config::builder("vmlinux").image(&image).build()?).start()?;
    /// let output = vm.run(&Command::of_image(&image)?)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn image(mut self, image: &Image) -> Self {
        let variables = image.environment.iter();
        let directory = image.working_directory.clone().unwrap_or_default();
        self.image = Some(Overlay {
            environment: variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            user: image.user.clone(),
            working_directory: std::path::Path::new("/").join(directory),
            ..Overlay::default()
        });
        self.machine.has_agent = true;
        let mut drive = Drive::new("image", &image.disk);
        drive.root = true;
        drive.read_only = true;
        self.drive(drive)
    }
}

impl Command {
    /// The image's own entrypoint and command. It fails if the image has neither.
    pub fn of_image(image: &Image) -> Result<Self> {
        let mut words = image.entrypoint.iter().chain(&image.command);
        match words.next() {
            Some(name) => Ok(Self::new(name).args(words.map(OsString::from))),
            None => invalid("this image has no command of its own; name a program".into()),
        }
    }
}
