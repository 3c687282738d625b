//! Which versions of the driver, NVRTC and the headers work together.

use std::fmt;

/// The first driver with tensor maps.
const OLDEST_DRIVER: Version = Version(12, 0);

/// A major and a minor number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub i32, pub i32);

impl Version {
    /// From the form of `CUDA_VERSION`.
    pub fn of_number(number: i32) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }

    /// That of the text of `cuda.h`.
    pub fn of_header(text: &str) -> Option<Self> {
        text.lines()
            .find_map(|line| line.strip_prefix("#define CUDA_VERSION ")?.trim().parse().ok())
            .map(Self::of_number)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

pub(super) struct Versions {
    pub driver: Version,
    pub nvrtc: Version,
    pub headers: Option<Version>,
    /// The compute capabilities that NVRTC compiles for, times ten.
    pub targets: Vec<i32>,
}

impl Versions {
    pub fn check(&self) -> Result<(), String> {
        let Self { driver, nvrtc, .. } = self;
        if *driver < OLDEST_DRIVER {
            return Err(format!("the driver is for CUDA {driver}, and kiln needs {OLDEST_DRIVER}"));
        }
        // CubeCL gives the driver PTX, which compatibility between minor versions does not cover.
        if nvrtc > driver {
            return Err(format!(
                "the driver is for CUDA {driver}, and refuses the PTX of NVRTC {nvrtc}; update the driver, or put NVRTC \
                 {driver} or older first on the library path"
            ));
        }
        match self.headers.filter(|headers| headers.0 != nvrtc.0) {
            Some(headers) => {
                Err(format!("the headers in CUDA_PATH are of CUDA {headers}, but NVRTC is {nvrtc}"))
            }
            None => Ok(()),
        }
    }

    pub fn check_gpu(&self, capability: Version) -> Result<(), String> {
        match self.targets.contains(&(10 * capability.0 + capability.1)) {
            true => Ok(()),
            false => {
                Err(format!("NVRTC {} does not compile for compute capability {capability}", self.nvrtc))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(driver: i32, nvrtc: i32, header: &str) -> Versions {
        let [driver, nvrtc] = [driver, nvrtc].map(Version::of_number);
        Versions { driver, nvrtc, headers: Version::of_header(header), targets: vec![75, 90] }
    }

    #[test]
    fn parts_that_do_not_fit_together_are_named() {
        for (driver, nvrtc, header) in
            [(13_000, 13_000, ""), (13_000, 12_080, "#define CUDA_VERSION 12040\r\n")]
        {
            assert_eq!(versions(driver, nvrtc, header).check(), Ok(()));
        }
        for (driver, nvrtc, header, words) in [
            (12_040, 12_080, "", "CUDA 12.4, and refuses the PTX of NVRTC 12.8"),
            (12_090, 13_000, "", "NVRTC 13.0"),
            (11_080, 11_080, "", "needs 12.0"),
            (13_000, 13_000, "/* */\n#define CUDA_VERSION 12040\n", "of CUDA 12.4, but NVRTC is 13.0"),
        ] {
            let message = versions(driver, nvrtc, header).check().unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn a_gpu_that_nvrtc_has_dropped_is_refused() {
        let versions = versions(13_000, 13_000, "");
        assert_eq!(versions.check_gpu(Version(7, 5)), Ok(()));
        assert!(versions.check_gpu(Version(7, 0)).unwrap_err().contains("capability 7.0"));
    }
}
