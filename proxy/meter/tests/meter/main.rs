mod diagnosis;
mod estimates;
mod layers;
mod money;
mod rig;
mod step_time;
