//! Collectives among the devices of one process. Without NCCL, ranks copy from each other, and add up with kernels.
//!
//! An all-reduce is a reduce-scatter and an all-gather. So each element is summed once, and all ranks get the same bits.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use kiln::{Result, Session, Tensor};

use super::{
    Communicator, Link,
    header::{Call, Header, agree},
};
use crate::{
    DeviceGroup,
    copy::{Parcel, Route, joined},
    lock,
    nccl::{Clique, Collective},
};

/// What a rank brings to a meeting: its header, and what it has for each rank.
type Post = (Header, Vec<Option<Parcel>>);

/// Where the ranks meet.
struct Board {
    state: Mutex<State>,
    changed: Condvar,
    sessions: Vec<Session>,
    uploads: Vec<Session>,
    route: Route,
    clique: Option<Clique>,
}

struct State {
    posts: Vec<Option<Post>>,
    /// What the last meeting has for each rank that has not yet woken.
    answers: Vec<Option<Arc<Vec<Post>>>>,
    left: Option<usize>,
}

struct Local {
    board: Arc<Board>,
    rank: usize,
}

pub(crate) fn among(DeviceGroup { members, route }: &DeviceGroup) -> Vec<Communicator> {
    let (sessions, uploads): (Vec<_>, _) =
        members.iter().map(|member| (member.session.clone(), member.uploads.clone())).unzip();
    let (size, route) = (sessions.len(), *route);
    let state = Mutex::new(State { posts: vec![None; size], answers: vec![None; size], left: None });
    let clique = Clique::of(&sessions).filter(|_| route == Route::Direct);
    let board = Arc::new(Board {
        state,
        changed: Condvar::new(),
        sessions: sessions.clone(),
        uploads,
        route,
        clique,
    });
    let communicator = |(rank, session): (usize, &Session)| {
        let link = Mutex::new(Box::new(Local { board: board.clone(), rank }) as _);
        Communicator { session: session.clone(), rank, size, link }
    };
    sessions.iter().enumerate().map(communicator).collect()
}

impl Board {
    /// Sleeps until all ranks have posted, or one has left.
    fn meet(&self, rank: usize, post: Post) -> Arc<Vec<Post>> {
        let mut state = lock(&self.state);
        state.posts[rank] = Some(post);
        if state.posts.iter().all(Option::is_some) {
            let all = Arc::new(state.posts.iter_mut().filter_map(Option::take).collect());
            state.answers.fill(Some(all));
            self.changed.notify_all();
        }
        let is_pending = |state: &mut State| state.answers[rank].is_none() && state.left.is_none();
        let mut state = self.changed.wait_while(state, is_pending).unwrap_or_else(PoisonError::into_inner);
        state.answers[rank].take().unwrap_or_else(|| {
            state.posts[rank] = None;
            let header =
                |other| if Some(other) == state.left { Header::Left } else { Header::Ready(String::new()) };
            Arc::new((0..self.sessions.len()).map(|other| (header(other), Vec::new())).collect())
        })
    }
}

/// One rank's part in one call. A failure of its own goes along to the next meeting, where all learn of it.
struct Turn<'a> {
    board: &'a Board,
    rank: usize,
    call: Call,
    description: &'a str,
}

impl Turn<'_> {
    /// Meets the others. An error is one that all ranks now know of.
    fn meet<T>(&self, own: Result<(T, Vec<Option<Parcel>>)>) -> Result<(T, Arc<Vec<Post>>)> {
        let header = Header::of(self.description, &own);
        let (own, parcels) =
            own.map_or_else(|error| (Err(error), Vec::new()), |(own, parcels)| (Ok(own), parcels));
        let posts = self.board.meet(self.rank, (header, parcels));
        let own = own?;
        agree(self.call, posts.iter().map(|(header, _)| header)).map(|()| (own, posts))
    }

    fn confirm<T>(&self, own: Result<T>) -> Result<T> {
        self.meet(own.map(|own| (own, Vec::new()))).map(|(own, _)| own)
    }

    /// Sends what `piece` gives for each rank, and makes `join` of what the ranks sent here, in their order. The inner
    /// error is one that the others do not know of yet.
    fn swap(
        &self,
        input: Result<Tensor>,
        piece: impl Fn(&Tensor, usize) -> Result<Option<Tensor>>,
        join: impl FnOnce(&Session, &[Tensor]) -> Result<Tensor>,
    ) -> Result<Result<Tensor>> {
        let (session, ranks) = (&self.board.sessions[self.rank], 0..self.board.sessions.len());
        let pack = |input: Tensor| {
            let mut last: Option<(Tensor, Parcel)> = None;
            let parcel = |to: usize| {
                let Some(piece) = piece(&input, to)? else { return Ok(None) };
                if to == self.rank {
                    return Ok(Some(Parcel::Tensor(piece)));
                } else if last.as_ref().is_none_or(|(earlier, _)| !earlier.is(&piece)) {
                    last = Some((piece.clone(), Parcel::of(&piece)?));
                }
                Ok(last.as_ref().map(|(_, parcel)| parcel.clone()))
            };
            Ok(((), ranks.map(parcel).collect::<Result<_>>()?))
        };
        let ((), posts) = self.meet(input.and_then(pack))?;
        let parcels = posts.iter().filter_map(|(_, parcels)| parcels[self.rank].as_ref());
        let pieces = parcels
            .map(|parcel| parcel.deliver(&self.board.uploads[self.rank], self.board.route))
            .collect::<Result<Vec<_>>>();
        Ok(pieces.and_then(|pieces| join(session, &pieces)))
    }

    /// Every rank posts its source and its target, and the first makes NCCL's calls for all.
    fn through_nccl(&self, clique: &Clique, collective: Collective, input: Result<Tensor>) -> Result<Tensor> {
        let sessions = &self.board.sessions;
        let buffers = input
            .and_then(|input| collective.buffers(&sessions[self.rank], &input, self.rank, sessions.len()));
        let post = |buffers: [Tensor; 2]| {
            (buffers[1].clone(), buffers.map(|tensor| Some(Parcel::Tensor(tensor))).into())
        };
        let (target, posts) = self.meet(buffers.map(post))?;
        let posted = posts.iter().filter_map(|(_, parcels)| match &parcels[..] {
            [Some(Parcel::Tensor(source)), Some(Parcel::Tensor(target))] => {
                Some([source.clone(), target.clone()])
            }
            _ => None,
        });
        let outcome =
            if self.rank == 0 { clique.run(collective, &posted.collect::<Vec<_>>()) } else { Ok(()) };
        self.confirm(outcome).map(|()| target)
    }

    fn scatter(&self, input: Result<Tensor>) -> Result<Result<Tensor>> {
        let piece = |input: &Tensor, to: usize| {
            let edge = |rank: usize| input.shape()[0] * rank / self.board.sessions.len();
            input.slice(0, edge(to)..edge(to + 1)).map(Some)
        };
        self.swap(input, piece, |session, pieces| {
            pieces[1..].iter().try_fold(pieces[0].clone(), |sum, piece| session.add(&sum, piece))
        })
    }

    fn gather(&self, input: Result<Tensor>) -> Result<Result<Tensor>> {
        self.swap(input, |input, _| Ok(Some(input.clone())), |session, pieces| joined(session, pieces, 0))
    }
}

impl Link for Local {
    fn exchange(&mut self, call: Call, description: String, input: Result<Tensor>) -> Result<Tensor> {
        let turn = Turn { board: &self.board, rank: self.rank, call, description: &description };
        let collective = match call {
            Call::Barrier => None,
            Call::AllReduce(_) => Some(Collective::AllReduce),
            Call::ReduceScatter(_) => Some(Collective::ReduceScatter),
            Call::AllGather => Some(Collective::AllGather),
            Call::Broadcast(root) => Some(Collective::Broadcast(root)),
        };
        if let Some((clique, collective)) = self.board.clique.as_ref().zip(collective) {
            return turn.through_nccl(clique, collective, input);
        }
        let result = match call {
            Call::Barrier => input,
            Call::AllReduce(_) => {
                let flat = input.clone().and_then(|input| input.reshape([input.numel()]));
                turn.gather(turn.scatter(flat)?)?.and_then(|sum| sum.reshape(input?.shape()))
            }
            Call::ReduceScatter(_) => turn.scatter(input)?,
            Call::AllGather => turn.gather(input)?,
            Call::Broadcast(root) => {
                let piece = |input: &Tensor, _| Ok((self.rank == root).then(|| input.clone()));
                turn.swap(input, piece, |_, pieces| Ok(pieces[0].clone()))?
            }
        };
        // No rank goes on, and writes to its tensor, while another still reads that.
        turn.confirm(result)
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        lock(&self.board.state).left.get_or_insert(self.rank);
        self.board.changed.notify_all();
    }
}
