//! Container images, from their sources to their disks.
//!
//! These tests need Debian's `apache2-utils`, `docker-registry`, `erofs-utils`, `openssl`, `skopeo`,
//! `umoci` and `zstd`, which `.ci/run` installs.

mod cache;
mod damage;
mod erofs;
mod layers;
mod layout;
mod mock;
mod mock_registry;
mod real_registry;
mod sources;
mod tar;
mod work;
