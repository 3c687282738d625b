//! CUDA's stream capture reaches across a process. CubeCL and PyTorch capture in its global mode, in which a wait on any
//! other thread fails and invalidates the capture, unless that thread has opted out.

use std::sync::OnceLock;

/// What opts the calling thread out, once CUDA is in use.
pub static OPT_OUT: OnceLock<fn()> = OnceLock::new();

/// Lets the calling thread wait for a GPU while another captures.
pub fn ignore_others() {
    OPT_OUT.get().into_iter().for_each(|opt_out| opt_out());
}
