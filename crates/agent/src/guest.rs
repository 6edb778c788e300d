//! The state that all requests share.

use crate::children::Children;
use crate::refresh::Refresher;
use crate::setup::Setup;

pub struct Guest {
    pub setup: Setup,
    pub children: Children,
    pub refresher: Refresher,
}

impl Guest {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            children: Children::default(),
            refresher: Refresher::default(),
        }
    }
}
