//! Tiles: boxes of a tensor map, in memory that a team shares.
//!
//! A cube's tile is in shared memory, and a core's on its stack. [`Tile::load`] is the simple way to fill
//! one. To overlap loads with arithmetic, make it [`double`](Tile::double), and run this loop:
//!
//! ```text
//! tile.fetch(map, first);
//! for each box {
//!     tile.land();              // and any other tiles
//!     sync(team);
//!     tile.fetch(map, next);    // if there is one
//!     ... tile.get(row, col) ...
//! }
//! ```

mod copy;
mod place;
mod tma;

use cubecl::{intrinsic, prelude::*};
use kiln_launch::{
    TileMapMut, convert,
    runtime::checked::{Violation, verify},
    tensor_map::{Form, TileMap},
};
pub(crate) use {copy::*, place::*, tma::*};

use crate::{
    cuda::{instruction, shared_address},
    team::{self, Team},
};

/// One box of a map. Every member of the team must make the same calls, but for those on elements.
#[derive(CubeType)]
pub struct Tile<E: Numeric> {
    values: Box<[E]>,
    /// Where the copy keeps this unit's part of the box that is on its way.
    staged: Box<[E]>,
    /// The address at which TMA reports that the box has arrived.
    barrier: u32,
    /// The number of boxes that have landed.
    landed: RuntimeCell<u32>,
    #[cube(comptime)]
    pub form: Form,
    #[cube(comptime)]
    team: Team,
    #[cube(comptime)]
    buffers: usize,
    /// What an access outside it is reported as.
    #[cube(comptime)]
    violation: Violation,
}

#[cube]
impl<E: Numeric> Tile<E> {
    /// A tile for the boxes of `map`, with unspecified contents. `team` is a core or a cube.
    pub fn new(map: &TileMap<E>, #[comptime] team: Team) -> Tile<E> {
        Tile::<E>::of(map, team, 1usize)
    }

    /// A tile with room for the next box too.
    pub fn double(map: &TileMap<E>, #[comptime] team: Team) -> Tile<E> {
        Tile::<E>::of(map, team, 2usize)
    }

    /// A padded tile that belongs to no map, for a kernel's own values.
    pub fn blank(#[comptime] rows: usize, #[comptime] cols: usize, #[comptime] team: Team) -> Tile<E> {
        let size = E::size();
        Tile::<E>::declare(
            comptime!(Form::padded(rows, cols, size)),
            team,
            1usize,
            comptime!(Violation::OutsideBlankTile),
        )
    }

    fn of(map: &TileMap<E>, #[comptime] team: Team, #[comptime] buffers: usize) -> Tile<E> {
        let violation = comptime!(map.argument.map_or(Violation::OutsideBlankTile, Violation::OutsideTile));
        Tile::<E>::declare(comptime!(map.form), team, buffers, violation)
    }

    fn declare(
        #[comptime] form: Form,
        #[comptime] team: Team,
        #[comptime] buffers: usize,
        #[comptime] violation: Violation,
    ) -> Tile<E> {
        comptime! {
            assert!(team != Team::Plane, "a tile belongs to a core or to a cube");
            assert!(team == Team::Cube || !form.hardware, "TMA needs a tile that belongs to a cube");
        }
        let len = comptime!(buffers * form.stride());
        let values = memory::<E>(len, comptime!(form.swizzle.period()), team);
        let mut barrier = 0u32;
        if comptime!(form.hardware) {
            barrier = shared_address::<u64>(&Shared::<[u64]>::new_slice(1usize));
            if UNIT_POS == 0 {
                init_barrier(barrier, 1u32);
            }
            sync_cube();
        }
        let staged = staging::<E>(form, team);
        Tile::<E> {
            values,
            staged,
            barrier,
            landed: RuntimeCell::<u32>::new(0u32),
            form,
            team,
            buffers,
            violation,
        }
    }

    /// Replaces the contents with the box of `map` at `at`, once the team has finished with them.
    pub fn load(&mut self, map: &TileMap<E>, at: Sequence<i32>) {
        self.release();
        self.fetch(map, at);
        self.land();
        team::sync(self.team);
    }

    /// Starts to load the box of `map` at `at`. The team must have synced since the last box landed, and
    /// if the tile is not double, since it last read that one. If it has set elements, it must have
    /// [released](Tile::release) them.
    pub fn fetch(&mut self, map: &TileMap<E>, at: Sequence<i32>) {
        comptime!(assert!(self.form == map.form, "a tile takes the boxes of the map that it was made for"));
        let start = self.start(self.landed.read() + 1);
        let end = start + comptime!(self.form.stride());
        if comptime!(self.form.hardware) {
            if UNIT_POS == 0 {
                expect(self.barrier, comptime!(self.form.bytes()));
                tma_load::<E>(map, &at, shared_address::<E>(&self.values[start..end]), self.barrier, 1usize);
            }
        } else if comptime!(self.team == Team::Core) {
            copy_in::<E>(map, &at, &mut self.values[start..end], self.team);
        } else {
            stage::<E>(map, &at, &mut self.staged);
        }
    }

    /// Makes the box that was fetched the contents, from the team's next sync on.
    pub fn land(&mut self) {
        let before = self.landed.read();
        self.landed.store(before + 1);
        if comptime!(self.form.hardware) {
            wait_for(self.barrier, before & 1);
        } else if comptime!(self.team == Team::Cube) {
            let start = self.start(before + 1);
            unstage::<E>(
                &self.staged,
                &mut self.values[start..start + comptime!(self.form.stride())],
                self.form,
            );
        }
    }

    /// Writes the contents to the box of `map` at `at`, once the team has finished setting them. What
    /// lies past the tensor's ends is dropped, and so is all of a box that starts before it.
    pub fn store(&self, map: &mut TileMapMut<E>, at: Sequence<i32>) {
        comptime!(assert!(self.form == map.form, "a tile takes the boxes of the map that it was made for"));
        self.release();
        if starts_inside(&at) {
            if comptime!(self.form.hardware) {
                if UNIT_POS == 0 {
                    tma_store::<E>(&*map, &at, shared_address::<E>(self.contents()));
                    instruction("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");
                }
            } else {
                let own = team::columns::<Const<1>>(comptime!(vectors(self.form)).runtime(), self.team);
                copy_out::<E>(map, &at, self.contents(), own);
            }
        }
        team::sync(self.team);
    }

    /// Syncs the team, and shows its writes to TMA too.
    pub fn release(&self) {
        if comptime!(self.form.hardware) {
            show_to_tma();
        }
        team::sync(self.team);
    }

    /// The number of rows.
    pub fn rows(&self) -> comptime_type!(usize) {
        comptime!(self.form.matrix().0)
    }

    /// The number of columns.
    pub fn cols(&self) -> comptime_type!(usize) {
        comptime!(self.form.matrix().1)
    }

    /// One element, as `T`.
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        self.vector::<T, Const<1>>(row, col).extract(0usize)
    }

    /// The elements of `row` from `col` on, as `T`.
    pub fn vector<T: Numeric, N: Size>(&self, row: usize, col: usize) -> Vector<T, N> {
        let mut stored = Vector::<E, N>::new(E::from_int(0));
        if self.has::<N>(row, col) {
            #[unroll]
            for lane in 0..N::value() {
                // SAFETY: the place was just tested, unless the launch is unchecked.
                stored.insert(lane, unsafe { *self.values.get_unchecked(self.offset(row, col + lane)) });
            }
        }
        convert::<E, T, N>(stored)
    }

    /// Writes one element.
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        self.set_vector::<T, Const<1>>(row, col, Vector::new(value));
    }

    /// Writes the elements of `row` from `col` on.
    pub fn set_vector<T: Numeric, N: Size>(&mut self, row: usize, col: usize, value: Vector<T, N>) {
        let stored = convert::<T, E, N>(value);
        if self.has::<N>(row, col) {
            #[unroll]
            for lane in 0..N::value() {
                let offset = self.offset(row, col + lane);
                // SAFETY: the place was just tested, unless the launch is unchecked.
                unsafe { *self.values.get_unchecked_mut(offset) = stored.extract(lane) };
            }
        }
    }

    /// Makes the rows from `row` on zero. The whole team must call it.
    pub fn clear_from(&mut self, row: usize) {
        let (rows, cols) = (self.rows(), self.cols());
        let own = team::columns::<Const<1>>(comptime!(rows * cols).runtime(), self.team);
        for at in range_stepped(own.start + row * cols, own.end, own.step) {
            self.set::<E>(at / cols, at % cols, E::from_int(0));
        }
        self.release();
    }

    /// The memory of the contents, laid out as [`form`](Self::form) says.
    pub fn contents(&self) -> &[E] {
        let start = self.start(self.landed.read());
        &self.values[start..start + comptime!(self.form.stride())]
    }

    /// Whether `N` elements from this place on may be reached. A checked kernel reports those that may not.
    fn has<N: Size>(&self, row: usize, col: usize) -> bool {
        let (rows, cols, lanes) = (self.rows(), self.cols(), N::value());
        verify(row < rows && col < comptime!((cols + 1).saturating_sub(lanes)), self.violation)
    }

    fn offset(&self, row: usize, col: usize) -> usize {
        self.start(self.landed.read()) + position(row, col, self.form)
    }

    /// Where box number `number` lies.
    fn start(&self, number: u32) -> usize {
        number as usize % self.buffers * comptime!(self.form.stride())
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn memory<E: Numeric>(
    #[comptime] len: usize,
    #[comptime] alignment: usize,
    #[comptime] team: Team,
) -> Box<[E]> {
    intrinsic!(|scope| match team {
        Team::Core => Array::<E>::__expand_new(scope, len).expand.into(),
        _ => Shared::<[E]>::__expand_new_aligned_slice(scope, len, alignment).expand.into(),
    })
}
