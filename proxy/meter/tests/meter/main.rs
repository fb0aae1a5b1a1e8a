mod diagnosis;
mod estimates;
mod money;
mod rig;
mod step_time;
